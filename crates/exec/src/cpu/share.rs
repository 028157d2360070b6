//! The CPU's share of the experts of a layer that a GPU runs.
//!
//! The GPU leaves its rows and their shares in the host's memory. Four commands then prepare the rows, multiply them by
//! the gate and up matrices, prepare the results, and sum each row's products with the down matrices. The down biases
//! are the GPU's to add.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use dwell_circuit::{Gate, Gating, WeightIdx};
use dwell_formats::Format;
use dwell_kernels::cpu::{self, Activations, Level, Matrix, Quantized, STRIP_ROWS, Strip, Sums, Workspace};
use dwell_runtime::{Block, Buffer, Completion, Device, Kernel, PreparedGpu};

use super::batches::{BATCH_ROWS, Batch, Batches};
use super::deal::{Dealer, Hand};
use super::experts::{add_share, join};
use super::inputs::{Gains, vector};
use super::table::Table;
use super::weights::LONE_STRIP_ROWS;
use crate::{Program, Result};

/// A GPU waits for the result, so the caller watches for it this long before it sleeps.
const WATCH: Duration = Duration::from_millis(2);

/// The stages of a layer's experts.
pub(crate) struct Shared<'a> {
    pub(crate) gate: &'a Gate,
    pub(crate) down: WeightIdx,
    pub(crate) top_k: usize,
    /// Where each matrix starts in an expert's bytes.
    pub(crate) starts: [usize; 3],
}

/// Rows of floats in the host's memory, for up to `rows` rows of a step.
pub(crate) struct Exchange<'a> {
    pub(crate) rows: usize,
    pub(crate) inputs: &'a Buffer,
    pub(crate) shares: &'a Buffer,
    pub(crate) sums: &'a Buffer,
}

/// One of an expert's matrices.
struct Part {
    format: Format,
    rows: usize,
    columns: usize,
    bytes: Range<usize>,
    /// A row for each expert, or nothing.
    biases: Vec<f32>,
}

impl Part {
    fn rows_of(&self, strip: usize, height: usize) -> Range<usize> {
        strip * height..self.rows.min((strip + 1) * height)
    }

    /// The strip lives only within a command.
    fn strip<'a>(&self, job: &'a Job, expert: usize, rows: Range<usize>) -> Strip<'a> {
        let address = job.addresses[expert].expect("only experts with an address are in a batch") + self.bytes.start;
        // SAFETY: whoever started the job vouches for the expert's bytes.
        let bytes = unsafe { std::slice::from_raw_parts(address as *const u8, self.bytes.len()) };
        Matrix::new(self.format, self.columns, bytes).strip(rows)
    }

    fn add_bias(&self, expert: usize, rows: Range<usize>, sums: &mut [Sums]) {
        if !self.biases.is_empty() {
            sums.iter_mut().for_each(|sums| add_share(sums, 1.0, &self.biases[expert * self.rows..][rows.clone()]));
        }
    }
}

/// Rows as products take them: floats and, for block formats, 8-bit blocks.
struct Prepared {
    columns: usize,
    floats: Table<f32>,
    blocks: Option<Table<Quantized>>,
}

impl Prepared {
    /// # Safety
    /// The row is this task's alone.
    unsafe fn quantize(&self, level: Level, row: usize) {
        if let Some(blocks) = &self.blocks {
            // SAFETY: the caller has the row to itself.
            unsafe {
                cpu::quantize(level, self.floats.part(row, 0..self.columns), blocks.part_mut(row, 0..blocks.width()))
            };
        }
    }

    /// # Safety
    /// No command writes them meanwhile.
    unsafe fn activations(&self) -> Activations<'_> {
        // SAFETY: the caller rules out writers.
        unsafe {
            let blocks = self.blocks.as_ref().map_or(&[][..], |blocks| blocks.rows(0..blocks.height()));
            Activations { floats: self.floats.rows(0..self.floats.height()), blocks }
        }
    }
}

struct Layer {
    norm: Option<Gains>,
    gating: Gating,
    experts: usize,
    top_k: usize,
    parts: [Part; 3],
    posted: Table<f32>,
    shares: Table<f32>,
    sums: Table<f32>,
    inputs: Prepared,
    /// A row for each of a row's experts.
    hidden: Prepared,
}

/// What the commands are to do. Written only while none runs.
struct Job {
    layer: usize,
    rows: usize,
    batches: Batches,
    addresses: Vec<Option<usize>>,
    /// Whether the sums hold those of other experts already.
    adds: bool,
}

impl Job {
    fn height(&self) -> usize {
        if self.rows == 1 { LONE_STRIP_ROWS } else { STRIP_ROWS }
    }
}

#[repr(align(128))]
struct Worker {
    workspace: Workspace,
    sums: [Vec<Sums>; 2],
    totals: Vec<Sums>,
    /// When it last ran out of tasks.
    ended: Instant,
}

struct Context {
    level: Level,
    layers: Vec<Layer>,
    job: UnsafeCell<Job>,
    dealer: Dealer,
    workers: Vec<Mutex<Worker>>,
}

// SAFETY: only the job is not `Sync` by itself, and it never has a writer and a reader at once.
unsafe impl Sync for Context {}

type Command = fn(&Layer, Level, &Job, Hand<'_>, &mut Worker);

/// Workers that compute some of a layer's experts while the GPU does the others.
pub(crate) struct CpuShare {
    context: Arc<Context>,
    /// All commands, and all but the first.
    batches: [PreparedGpu; 2],
    running: Option<Completion>,
}

impl CpuShare {
    pub(crate) fn new(
        program: &Program,
        stages: &[Shared<'_>],
        device: &Device,
        exchange: &Exchange<'_>,
    ) -> Result<Self> {
        let most = |size: &dyn Fn(&Shared<'_>) -> usize| stages.iter().map(size).max().unwrap_or(0);
        let (rows, top_k) = (exchange.rows, most(&|stage| stage.top_k));
        let room = |rows, columns| -> Result<(Table<f32>, Table<Quantized>)> {
            let floats = Table::allocate(device, rows, Activations::stride(columns))?;
            Ok((floats, Table::allocate(device, rows, Quantized::row_len(columns))?))
        };
        let inputs = room(rows, most(&|stage| program.weight(stage.gate.gate).columns))?;
        let hidden = room(rows * top_k, most(&|stage| program.weight(stage.down).columns))?;
        let layer = |&Shared { gate, down, top_k, starts }: &Shared<'_>| {
            let (weights, biases) = ([gate.gate, gate.up, down], [gate.biases[0], gate.biases[1], None]);
            let parts: [Part; 3] = std::array::from_fn(|index| {
                let (weight, start) = (program.weight(weights[index]), starts[index]);
                let biases = biases[index].map_or(Vec::new(), |biases| vector(program, biases));
                let bytes = start..start + weight.matrices[0].len();
                Part { format: weight.format, rows: weight.rows, columns: weight.columns, bytes, biases }
            });
            let prepared = |(floats, blocks): &(Table<f32>, Table<Quantized>), rows, parts: &[Part]| {
                let (columns, has_blocks) = (parts[0].columns, parts.iter().any(|part| part.format.block_len() > 1));
                let blocks = has_blocks.then(|| blocks.view(0, rows, Quantized::row_len(columns)));
                Prepared { columns, floats: floats.view(0, rows, Activations::stride(columns)), blocks }
            };
            Ok(Layer {
                norm: Gains::new(program, gate.input.norm),
                gating: gate.gating,
                experts: program.weight(down).matrices.len(),
                top_k,
                posted: Table::over(exchange.inputs, device, rows, parts[0].columns)?,
                shares: Table::over(exchange.shares, device, rows, top_k)?,
                sums: Table::over(exchange.sums, device, rows, parts[2].rows)?,
                inputs: prepared(&inputs, rows, &parts[..2]),
                hidden: prepared(&hidden, rows * top_k, &parts[2..]),
                parts,
            })
        };
        let layers = stages.iter().map(layer).collect::<Result<Vec<_>>>()?;

        let (threads, experts) =
            (device.info().processors, layers.iter().map(|layer| layer.experts).max().unwrap_or(0));
        let row_bytes = layers.iter().flat_map(|layer| &layer.parts).map(|part| part.bytes.len() / part.rows).max();
        let worker = |_| {
            let [gates, ups, totals] = [BATCH_ROWS, BATCH_ROWS, rows].map(|rows| vec![[0.0; STRIP_ROWS]; rows]);
            let workspace = Workspace::new(row_bytes.unwrap_or(0));
            Mutex::new(Worker { workspace, sums: [gates, ups], totals, ended: Instant::now() })
        };
        let batches = Batches::new(rows * top_k, experts)?;
        let job = UnsafeCell::new(Job { layer: 0, rows: 0, batches, addresses: vec![None; experts], adds: false });
        let (level, workers) = (super::fastest_level()?, (0..threads).map(worker).collect());
        Self::prepare(Arc::new(Context { level, layers, job, dealer: Dealer::new(threads), workers }), device)
    }

    fn prepare(context: Arc<Context>, device: &Device) -> Result<Self> {
        let (queue, mut commands) = (device.queue()?, Vec::new());
        let bodies: [Command; 4] = [Layer::prepare_inputs, Layer::gate, Layer::prepare_hidden, Layer::combine];
        for (number, body) in bodies.into_iter().enumerate() {
            let (shared, grid) = (Arc::clone(&context), [context.workers.len() as u32, 1, 1]);
            let kernel = Kernel::host("experts", move |block: &Block| {
                let worker = &mut shared.workers[block.worker()].lock().unwrap_or_else(PoisonError::into_inner);
                // SAFETY: a command is running, so nothing is writing the job.
                let job = unsafe { &*shared.job.get() };
                let hand = shared.dealer.hand(number, block.index()[0] as usize, block.worker());
                body(&shared.layers[job.layer], shared.level, job, hand, worker);
            });
            // SAFETY: the kernel takes no arguments, owns its buffers, and has the grid that it was made for.
            commands.push((unsafe { queue.prepare(&kernel, grid, [1, 1, 1], &[]) }?, true));
        }
        // SAFETY: each command depends on those before it.
        let batches = unsafe { [queue.prepare_batch(&commands)?, queue.prepare_batch(&commands[1..])?] };
        Ok(Self { context, batches, running: None })
    }

    /// Starts on these `experts`, each with the address of its bytes, for a step's `choices`. Their sums replace those
    /// in the exchange, or are added to them.
    ///
    /// # Safety
    /// Until [`finish`](Self::finish), the experts' bytes stay as they are, and nothing else uses the exchange.
    pub(crate) unsafe fn start(
        &mut self,
        layer: usize,
        choices: &[u32],
        experts: &[(usize, usize)],
        adds: bool,
    ) -> Result<()> {
        self.finish()?;
        let Context { level, layers, job, dealer, .. } = &*self.context;
        // SAFETY: no command is running.
        let (job, stages) = (unsafe { &mut *job.get() }, &layers[layer]);
        (job.layer, job.rows, job.adds) = (layer, choices.len() / stages.top_k, adds);
        job.addresses.fill(None);
        experts.iter().for_each(|&(expert, address)| job.addresses[expert] = Some(address));
        job.batches.group_by_expert(choices, stages.experts, stages.top_k);
        job.batches.retain(|expert| job.addresses[expert].is_some());
        dealer.reset();
        // SAFETY: no command is running, and the caller keeps others away until the batch has ended.
        self.running = Some(unsafe {
            if job.rows == 1 {
                stages.prepare_input(*level, 0);
            }
            self.batches[usize::from(job.rows == 1)].dispatch()
        }?);
        Ok(())
    }

    /// Waits for what was started, if anything was, and says when it ended.
    pub(crate) fn finish(&mut self) -> Result<Option<Instant>> {
        let Some(running) = self.running.take() else { return Ok(None) };
        let began = Instant::now();
        while !running.poll()? {
            if began.elapsed() < WATCH { thread::yield_now() } else { running.wait()? }
        }
        let ended = |worker: &Mutex<Worker>| worker.lock().unwrap_or_else(PoisonError::into_inner).ended;
        Ok(self.context.workers.iter().map(ended).max())
    }
}

impl Drop for CpuShare {
    fn drop(&mut self) {
        // The experts' bytes may be freed next.
        let _ = self.finish();
    }
}

impl Layer {
    /// # Safety
    /// The row is this task's alone.
    unsafe fn prepare_input(&self, level: Level, row: usize) {
        // SAFETY: the GPU has posted the row, and the caller has its prepared forms to itself.
        unsafe {
            let floats = self.inputs.floats.part_mut(row, 0..self.inputs.columns);
            Gains::apply(self.norm.as_ref(), level, self.posted.rows(row..row + 1), floats);
            self.inputs.quantize(level, row);
        }
    }

    /// A task is a row.
    fn prepare_inputs(&self, level: Level, job: &Job, hand: Hand<'_>, _: &mut Worker) {
        // SAFETY: the row is this task's.
        hand.tasks(job.rows).for_each(|task| unsafe { self.prepare_input(level, task.index) });
    }

    /// A task is the same strip of both matrices, for one batch of rows.
    fn gate(&self, level: Level, job: &Job, hand: Hand<'_>, worker: &mut Worker) {
        let ([gate, up, _], Worker { workspace, sums: [gates, ups], .. }) = (&self.parts, worker);
        // SAFETY: the command before this one prepared them.
        let (inputs, strips) = (unsafe { self.inputs.activations() }, gate.rows.div_ceil(job.height()));
        let locate = |task: usize| (job.batches.get(task / strips), gate.rows_of(task % strips, job.height()));
        for task in hand.tasks(job.batches.len() * strips) {
            let (Batch { expert, inputs: picks, outputs }, columns) = locate(task.index);
            let [first, second] = [gate, up].map(|part| part.strip(job, expert, columns.clone()));
            let next = task.next.map(locate).map(|(batch, rows)| gate.strip(job, batch.expert, rows));
            cpu::multiply(level, first, Some(second), inputs, picks, gates, workspace);
            self.hidden.floats.claim(outputs, columns.clone());
            cpu::multiply(level, second, next, inputs, picks, ups, workspace);
            let (gates, ups) = (&mut gates[..picks.len()], &mut ups[..picks.len()]);
            gate.add_bias(expert, columns.clone(), gates);
            up.add_bias(expert, columns.clone(), ups);
            join(level, self.gating, gates, ups);
            for (&row, gated) in outputs.iter().zip(&*gates) {
                // SAFETY: these columns of the batch's rows are this task's.
                unsafe { self.hidden.floats.part_mut(row as usize, columns.clone()) }
                    .copy_from_slice(&gated[..columns.len()]);
            }
        }
    }

    /// A task is a batch.
    fn prepare_hidden(&self, level: Level, job: &Job, hand: Hand<'_>, _: &mut Worker) {
        for &row in hand.tasks(job.batches.len()).flat_map(|task| job.batches.get(task.index).outputs) {
            // SAFETY: the batch's rows are this task's.
            unsafe { self.hidden.quantize(level, row as usize) };
        }
    }

    /// A task is the same strip of every expert, so each sum has a fixed order.
    fn combine(&self, level: Level, job: &Job, hand: Hand<'_>, worker: &mut Worker) {
        let (down, Worker { workspace, sums: [sums, _], totals, ended }) = (&self.parts[2], worker);
        // SAFETY: the command before this one prepared the rows, and the GPU has posted the shares.
        let (hidden, shares) = unsafe { (self.hidden.activations(), self.shares.rows(0..job.rows)) };
        let strip = |task, batch| down.strip(job, job.batches.get(batch).expert, down.rows_of(task, job.height()));
        for task in hand.tasks(down.rows.div_ceil(job.height())) {
            let (columns, totals) = (down.rows_of(task.index, job.height()), &mut totals[..job.rows]);
            totals.fill([0.0; STRIP_ROWS]);
            for batch in 0..job.batches.len() {
                let Batch { inputs: rows, outputs: picks, .. } = job.batches.get(batch);
                let is_last = batch + 1 == job.batches.len();
                let next =
                    if is_last { task.next.map(|next| strip(next, 0)) } else { Some(strip(task.index, batch + 1)) };
                cpu::multiply(level, strip(task.index, batch), next, hidden, picks, sums, workspace);
                for ((&row, &pick), product) in rows.iter().zip(picks).zip(&*sums) {
                    add_share(&mut totals[row as usize], shares[pick as usize], &product[..columns.len()]);
                }
            }
            for (row, total) in totals.iter().enumerate() {
                // SAFETY: these columns are this task's.
                let sums = unsafe { self.sums.part_mut(row, columns.clone()) };
                sums.iter_mut().zip(total).for_each(|(sum, total)| *sum = if job.adds { *sum + total } else { *total });
            }
        }
        *ended = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use dwell_circuit::StageKind;

    use super::*;
    use crate::testing::RandomModel;
    use crate::{Capacity, CpuExecutor, Executor, Row, Step};

    /// The CPU executor, which is checked against the reference, rounds as the share does.
    #[test]
    fn two_groups_of_experts_add_up_to_what_the_executor_makes_of_the_layer() {
        let cases = [("qwen3moe", Format::Q4K), ("gpt-oss", Format::F16)];
        for ((architecture, format), count) in cases.into_iter().flat_map(|case| [(case, 1), (case, 9)]) {
            let program = RandomModel { layers: 1, ..RandomModel::new(architecture) }.with_format(format).program();
            let at = program.stages.iter().position(|stage| matches!(stage.kind, StageKind::Gate(_))).unwrap();
            let (StageKind::Gate(gate), StageKind::Combine(combine)) =
                (&program.stages[at].kind, &program.stages[at + 1].kind)
            else {
                panic!("a combine follows its gate")
            };
            let (device, capacity) =
                (Device::cpu(2).unwrap(), Capacity { rows: 9, outputs: 1, sequences: 1, context: 9, pages: 1 });
            let mut executor = CpuExecutor::new(Arc::clone(&program), &device, capacity).unwrap();
            let rows = Vec::from_iter((0..count as u32).map(|position| Row {
                token: 7 * position + 1,
                position,
                sequence: 0,
            }));
            let step = Step { rows: &rows, outputs: &[] };
            executor.run_stages(step, 0..at + 1).unwrap();
            let [input, residual, experts, shares] =
                [gate.input.edge, combine.residual.unwrap(), combine.experts, combine.shares]
                    .map(|edge| executor.read_edge(edge, count).unwrap());
            executor.run_stages(step, at + 1..at + 2).unwrap();

            let weights = [gate.gate, gate.up, combine.weight].map(|weight| &program.weight(weight).matrices);
            let banks =
                Vec::from_iter((0..weights[0].len()).map(|expert| weights.map(|all| &all[expert][..]).concat()));
            let starts = [0, weights[0][0].len(), weights[0][0].len() + weights[1][0].len()];
            let [inputs, posted, sums] = [&input, &shares, &input].map(|values| {
                let buffer = device.allocate(4 * values.len()).unwrap();
                buffer.write(0, bytemuck::cast_slice(values)).unwrap();
                buffer
            });
            let (top_k, exchange) =
                (combine.top_k, Exchange { rows: count, inputs: &inputs, shares: &posted, sums: &sums });
            let stages = [Shared { gate, down: combine.weight, top_k, starts }];
            let mut share = CpuShare::new(&program, &stages, &device, &exchange).unwrap();
            let choices = Vec::from_iter(experts.iter().map(|&expert| expert as u32));
            for is_first in [true, false] {
                let all = banks.iter().map(|bank| bank.as_ptr() as usize).enumerate();
                let group = Vec::from_iter(all.filter(|&(expert, _)| (expert == choices[0] as usize) == is_first));
                // SAFETY: the banks outlive the share, and the exchange is read only when it has finished.
                unsafe { share.start(0, &choices, &group, !is_first) }.unwrap();
                share.finish().unwrap();
            }

            let (mut actual, width) = (input.clone(), input.len() / count);
            sums.read(0, bytemuck::cast_slice_mut(&mut actual)).unwrap();
            let biases = combine.bias.map_or(vec![0.0; banks.len() * width], |bias| vector(&program, bias));
            for (index, expected) in executor.read_edge(combine.output, count).unwrap().into_iter().enumerate() {
                let slots = index / width * top_k..(index / width + 1) * top_k;
                let bias: f32 =
                    slots.map(|slot| shares[slot] * biases[choices[slot] as usize * width + index % width]).sum();
                let whole = residual[index] + combine.scale * (actual[index] + bias);
                assert!((whole - expected).abs() < 1e-4 * (1.0 + expected.abs()), "{architecture}, {count} rows");
            }
        }
    }
}
