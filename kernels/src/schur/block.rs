//! A 2 × 2 block.

use cubecl::prelude::*;

/// [a b; c d].
#[derive(CubeType)]
pub struct Block<F: Float, N: Size> {
    pub a: Vector<F, N>,
    pub b: Vector<F, N>,
    pub c: Vector<F, N>,
    pub d: Vector<F, N>,
}

#[cube]
impl<F: Float, N: Size> Block<F, N> {
    pub fn read(h: &[Vector<F, N>], corner: usize, pitch: usize) -> Block<F, N> {
        Block::<F, N> { a: h[corner], b: h[corner + 1], c: h[corner + pitch], d: h[corner + pitch + 1] }
    }

    pub fn write(&self, h: &mut [Vector<F, N>], corner: usize, pitch: usize) {
        h[corner] = self.a;
        h[corner + 1] = self.b;
        h[corner + pitch] = self.c;
        h[corner + pitch + 1] = self.d;
    }
}
