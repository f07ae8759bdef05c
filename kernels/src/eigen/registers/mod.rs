//! Small and medium matrices on a GPU: each is solved in the registers of one group of units.
//!
//! Only unrolled code can use registers. The prologue and the epilogue use `local_columns` in local memory instead,
//! which keeps the kernel short and its compilation fast.

mod cholesky;
mod load;
mod results;

use cubecl::prelude::*;

use self::{
    cholesky::factor_in_registers,
    load::{GroupTask, load_columns, sort_rows},
    results::{normalise_columns, write_columns},
};
use super::{
    eigenpair::pack_report,
    parallel_jacobi::{
        JacobiGroupLayout, get_unit_indices, is_set_in_any_group, reduce_convergence_flags, rescale_column, run_sweep,
    },
    params::EigenParams,
    rotation::{get_threshold, needs_another_sweep},
};
use crate::{
    components::{
        indexing::{Single, wrap_scalar},
        reduction::reduce_max_group,
        status,
    },
    dense::cholesky::{Shift, compute_working_scale, get_first_attempt, get_input_status, get_size},
};

/// Solves matrices of order up to `2 * layout.pair_count`, which is at most `layout.get_column_len()`.
/// `column_count` must be 2. It is a runtime value to prevent unrolling.
#[cube(launch, launch_unchecked)]
pub fn solve_in_registers<F: Float>(
    input: &[F], sizes: &[u32], values: &mut [F], vectors: &mut [F], reports: &mut [u32], params: &EigenParams,
    column_count: usize, #[comptime] layout: JacobiGroupLayout, #[define(F)] _float: ElemType,
) {
    let unit = get_unit_indices(layout);
    let group_index = (CUBE_POS * comptime![layout.group_count] + unit.group) as u32;
    let matrix = min(group_index, params.cholesky.matrix_count - 1);
    let size = get_size(sizes, matrix, &params.cholesky);
    let offset = unit.group * comptime![layout.get_column_len()];
    let task = GroupTask { matrix, size, offset, column_count, local_len: column_count * layout.row_count };
    let table_len = comptime![layout.group_count * layout.get_column_len()];
    let mut keys = Shared::<[F]>::new_slice(table_len);
    let mut ties = Shared::<[u32]>::new_slice(table_len);
    let mut permutation = Shared::<[u32]>::new_slice(table_len);
    let mut diagonal = Shared::<[F]>::new_slice(table_len);
    let entry_count = comptime![layout.get_entry_count()];
    let mut local_columns = Array::<F>::new(comptime![2 * entry_count]);
    let has_negative =
        sort_rows::<F>(input, &mut keys, &mut permutation, &mut diagonal, &task, &unit, params.cholesky.n, layout);
    let stats =
        load_columns::<F>(input, &permutation, &diagonal, &mut local_columns, &task, &unit, &params.cholesky, layout);

    let mut top = Array::<F>::new(entry_count);
    let mut bottom = Array::<F>::new(entry_count);
    let mut attempt = get_first_attempt(wrap_scalar(has_negative), &params.cholesky).extract(0usize);
    let mut error_status = get_input_status::<F, Single>(stats.max_abs, stats.skew, &params.cholesky).extract(0usize);
    loop {
        if error_status == status::OK && attempt > params.cholesky.last_attempt {
            error_status = status::NOT_SEMIDEFINITE;
        }
        #[unroll]
        for row in 0..layout.row_count {
            top[row] = local_columns[row];
            bottom[row] = local_columns[layout.row_count + row];
        }
        let scale = compute_working_scale::<F, Single>(stats.max_abs);
        let shift = Shift::<F, Single>::from_attempt(wrap_scalar(attempt), stats.sum_squares, &params.cholesky);
        let size = select(error_status == status::OK, task.size, 0usize);
        let has_failed =
            factor_in_registers::<F>(&mut top, &mut bottom, &diagonal, size, &scale, &shift, &task, &unit, layout);
        if !is_set_in_any_group(has_failed, layout) {
            break;
        }
        attempt += u32::cast_from(has_failed);
    }

    let mut is_active = error_status == status::OK;
    let mut sweep_count = 0u32;
    let mut sweep = 0u32;
    while sweep < params.max_sweeps && is_set_in_any_group(is_active, layout) {
        sweep += 1;
        sweep_count += u32::cast_from(is_active);
        let threshold =
            get_threshold::<F, Single>(wrap_scalar(is_active), wrap_scalar(attempt), params).extract(0usize);
        let flags = run_sweep::<F>(&mut top, &mut bottom, layout.pair_count, true, threshold, &unit, params, layout);
        let flags = wrap_scalar::<u32>(reduce_convergence_flags(flags, layout));
        is_active = needs_another_sweep::<Single>(flags).extract(0usize);
    }
    rescale_column::<F>(&mut top, layout);
    rescale_column::<F>(&mut bottom, layout);
    #[unroll]
    for entry in 0..entry_count {
        local_columns[entry] = top[entry];
        local_columns[entry_count + entry] = bottom[entry];
    }

    let attempt = wrap_scalar::<u32>(attempt);
    let shift = Shift::<F, Single>::from_attempt(attempt, stats.sum_squares, &params.cholesky);
    let column_status = normalise_columns::<F>(
        &mut local_columns,
        &mut keys,
        &mut ties,
        &permutation,
        &diagonal,
        &shift,
        stats.max_abs,
        &task,
        &unit,
        params,
        layout,
    );
    sync_cube();
    let column_status = wrap_scalar(reduce_max_group::<u32>(column_status, comptime![layout.to_group_reduction()]));
    if unit.is_member && group_index == matrix {
        write_columns::<F>(
            values,
            vectors,
            &local_columns,
            &keys,
            &ties,
            &permutation,
            error_status,
            &task,
            &unit,
            params,
            layout,
        );
        if unit.pair == 0 && unit.lane == 0 {
            let (code, is_active) = (wrap_scalar(error_status), wrap_scalar(is_active));
            let report = pack_report::<Single>(code, is_active, column_status, attempt, wrap_scalar(sweep_count));
            reports[matrix as usize] = report.extract(0usize);
        }
    }
}
