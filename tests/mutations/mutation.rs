//! Random mutations of a file's bytes.

use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

const NUMBERS: &str = "0 1 -1 2 7 255 65535 65536 2147483648 4294967296 9223372036854775807 18446744073709551615 \
                       18446744073709551616 0.5 1e39 1e308 1e999 1e-320 nan inf null 0:65535";
const PUNCTUATION: &str = "()[]{}<>\"',;:=|#%-+.eDµ \t\r\n\0";
const WORDS: [u32; 6] = [0, 8, 0xffff, 0x0004_0005, 0x7fff_ffff, 0xffff_ffff];

pub fn mutate_bytes(original: &[u8], rng: &mut StdRng) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..rng.random_range(1..=3) {
        if !bytes.is_empty() {
            apply_mutation(&mut bytes, rng);
        }
    }
    bytes
}

fn apply_mutation(bytes: &mut Vec<u8>, rng: &mut StdRng) {
    let (len, offset) = (bytes.len(), rng.random_range(0..bytes.len()));
    let max_len = *[1, 4, 40].choose(rng).unwrap();
    let range = offset..len.min(offset + rng.random_range(1..=max_len));
    let symbol = *PUNCTUATION.as_bytes().choose(rng).unwrap();
    let (replaced_range, replacement) = match rng.random_range(0..16) {
        0 => (offset..len, vec![]),
        1 | 2 => (range, vec![]),
        3 => (offset..offset + 1, vec![rng.random()]),
        4 => (offset..offset + 1, vec![bytes[offset] ^ (1 << rng.random_range(0..8))]),
        5 => (offset..offset, vec![symbol]),
        6 => (range.clone(), vec![symbol; range.len()]),
        7 => (offset..offset, bytes[range].repeat(1 << rng.random_range(0..10))),
        8 => {
            let destination = rng.random_range(0..len);
            (destination..destination, bytes[range].to_vec())
        }
        9 | 10 => (offset / 4 * 4..len.min(offset / 4 * 4 + 4), WORDS.choose(rng).unwrap().to_le_bytes().to_vec()),
        _ => {
            let start = (offset..len).find(|&i| bytes[i].is_ascii_digit()).unwrap_or(offset);
            let end = (start..len).find(|&i| !matches!(bytes[i], b'0'..=b'9' | b'.')).unwrap_or(len);
            let number = NUMBERS.split(' ').collect::<Vec<_>>().choose(rng).unwrap().as_bytes().to_vec();
            // Removing as much padding keeps a .npy header at its declared length.
            let growth = number.len().saturating_sub(end - start);
            if let Some(padding) = (end..len).find(|&i| bytes[i..].starts_with(&[b' '; 24])) {
                bytes.drain(padding..padding + growth);
            }
            (start..end, number)
        }
    };
    bytes.splice(replaced_range, replacement);
}
