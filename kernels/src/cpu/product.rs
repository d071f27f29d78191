//! Spreads matrix products over the threads. Dense layers and grouped experts both go through here.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;

use super::activations::{Activations, Block, Layout};
use super::matrix::{Matrix, PANELS, STRIP, StripRow};
use super::memory::Canvas;
use super::simd::{LANES, Simd};
use super::stack::Stack;
use super::tile::split_evenly;
use super::{Cpu, math};

/// The rows that meet a strip in one task: few enough for their activations to stay in the second-level cache.
const TASK_ROWS: usize = 48;

thread_local! {
    /// A task's results, and those of the second matrix of a gated pair.
    static RESULTS: RefCell<[[StripRow; TASK_ROWS]; 2]> = const { RefCell::new([[[[0.0; LANES]; PANELS]; TASK_ROWS]; 2]) };
}

/// A stack and the number of rows that it takes.
pub type Job<'a> = (&'a Stack, usize);

/// Adjusts finished results in place, given their row and first column in the output.
pub type Epilogue<'a> = &'a (dyn Fn(usize, usize, &mut [f32]) + Sync);

impl<S: Simd> Cpu<S> {
    /// Runs `jobs`, whose rows follow one another in the input and in the output. `source` gives each input row.
    pub(super) fn products<'x>(
        &self,
        jobs: &[Job],
        source: &(dyn Fn(usize) -> Cow<'x, [f32]> + Sync),
        epilogue: Epilogue,
    ) -> Vec<f32> {
        let inputs = self.prepare(jobs, source);
        let width = jobs.first().map_or(0, |(stack, _)| stack.outputs);
        let (mut passes, mut tasks, mut rows) = (Vec::new(), 0, 0);
        for (&(stack, count), inputs) in jobs.iter().zip(&inputs) {
            assert_eq!(stack.outputs, width);
            for own_rows in split_evenly(count, TASK_ROWS) {
                passes.push(Pass { first_task: tasks, first_row: rows + own_rows.start, stack, inputs, own_rows });
                tasks += stack.strips.len();
            }
            rows += count;
        }

        let out = Canvas::new(rows * width);
        self.pool.run(tasks, |task| {
            let pass = &passes[passes.partition_point(|pass| pass.first_task <= task) - 1];
            let (part, strip, column) = pass.stack.strips[task - pass.first_task];
            let columns = STRIP.min(pass.stack.parts[part].outputs - strip * STRIP);
            pass.run(self.simd, part, strip, |row, results| {
                let row = pass.first_row + row;
                epilogue(row, column, &mut results[..columns]);
                // SAFETY: each task has its own rows and columns.
                unsafe { out.write(row * width + column, &results[..columns]) };
            });
        });
        // SAFETY: the passes cover every row, and the strips every column.
        unsafe { out.finish() }
    }

    /// Each job's input, in each form that its parts take. A part that shares another's gets `None`.
    fn prepare<'x>(
        &self,
        jobs: &[Job],
        source: &(dyn Fn(usize) -> Cow<'x, [f32]> + Sync),
    ) -> Vec<Vec<Option<Activations>>> {
        let blanks = jobs.iter().map(|&(stack, rows)| -> Vec<_> {
            let blank = |part| (stack.same_input_as[part] == part).then(|| Blank::new(&stack.parts[part], rows));
            (0..stack.parts.len()).map(blank).collect()
        });
        let blanks: Vec<_> = blanks.collect();
        let rows: Vec<_> =
            jobs.iter().enumerate().flat_map(|(job, &(_, n))| (0..n).map(move |row| (job, row))).collect();
        self.pool.run(rows.len(), |index| {
            let ((job, row), values) = (rows[index], source(index));
            assert_eq!(values.len(), jobs[job].0.inputs);
            for blank in blanks[job].iter().flatten() {
                // SAFETY: each task writes its own row.
                unsafe { blank.fill(self.simd, row, &values) };
            }
        });
        // SAFETY: every row has been filled.
        let finish = |blank: Option<Blank>| blank.map(|blank| unsafe { blank.finish() });
        blanks.into_iter().map(|blanks| blanks.into_iter().map(finish).collect()).collect()
    }
}

/// Some rows of a job, against each strip of its stack.
struct Pass<'a> {
    first_task: usize,
    first_row: usize,
    stack: &'a Stack,
    inputs: &'a [Option<Activations>],
    own_rows: Range<usize>,
}

impl Pass<'_> {
    fn run<S: Simd>(&self, simd: S, part: usize, strip: usize, mut emit: impl FnMut(usize, &mut [f32])) {
        let multiply = |part: usize, out: &mut [StripRow]| {
            let x = self.inputs[self.stack.same_input_as[part]].as_ref().expect("the first of a form is prepared");
            self.stack.parts[part].multiply(simd, x, self.own_rows.clone(), strip, out);
        };
        RESULTS.with_borrow_mut(|[out, ups]| {
            let (out, ups) = (&mut out[..self.own_rows.len()], &mut ups[..self.own_rows.len()]);
            multiply(part, out);
            if let Some(activation) = self.stack.activation {
                multiply(1, ups);
                math::activate(simd, activation, out.as_flattened_mut(), ups.as_flattened());
            }
            out.iter_mut().enumerate().for_each(|(row, results)| emit(row, results.as_flattened_mut()));
        });
    }
}

/// [`Activations`] in the making.
enum Blank<'a> {
    Float(Canvas<f32>),
    Int(Canvas<Block>, &'a Layout),
}

impl<'a> Blank<'a> {
    fn new(matrix: &'a Matrix, rows: usize) -> Self {
        match matrix.layout() {
            Some(layout) => Self::Int(Canvas::new(rows * layout.blocks), layout),
            None => Self::Float(Canvas::new(rows * matrix.inputs)),
        }
    }

    /// # Safety
    /// No other thread may fill this row.
    unsafe fn fill<S: Simd>(&self, simd: S, row: usize, values: &[f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Float(canvas) => canvas.write(row * values.len(), values),
                Self::Int(canvas, layout) => {
                    layout.quantize(simd, values, |index, block| canvas.write(row * layout.blocks + index, &[block]));
                }
            }
        }
    }

    /// # Safety
    /// Every row must have been filled.
    unsafe fn finish(self) -> Activations {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Float(canvas) => Activations::Float(canvas.finish()),
                Self::Int(canvas, _) => Activations::Int(canvas.finish()),
            }
        }
    }
}
