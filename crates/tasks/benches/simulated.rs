//! The scheduler with 1,000 simulated nodes, on one core: `cargo bench -p runyard-tasks`.
//!
//! Only the time inside the scheduler counts. The last line is JSON, for benches/tasks.py.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use runyard_tasks::protocol::{AttemptResult, Ended, FromRunner, ToRunner};
use runyard_tasks::{Admission, Capacity, NewTask, Notice, Scheduler, StageSpec, TaskId, TaskSpec, WHOLE};

const NODES: u32 = 1_000;
const NODE: Capacity =
    Capacity { cpus: 8 * WHOLE, gpus: 0, memory: 32 << 30, slots: 1_024, usual_cpus: WHOLE };
/// The leader takes the reports that have come in this often.
const ROUND: Duration = Duration::from_millis(1);

struct Counting;
static HELD: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.store(HELD.load(Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.store(HELD.load(Relaxed) - layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Two stages, of which each task of the second waits for one of the first.
fn graph(tasks: u32) -> Scheduler {
    let mut scheduler = Scheduler::new();
    let [first, second] = [(); 2].map(|()| scheduler.add_stage(&StageSpec::default()));
    for _ in 0..tasks / 2 {
        scheduler.add(NewTask::new(first, TaskSpec::default()));
    }
    for earlier in 0..tasks / 2 {
        scheduler.add(NewTask { after: &[TaskId(earlier)], ..NewTask::new(second, TaskSpec::default()) });
    }
    scheduler
}

/// Returns the scheduler's seconds, and its bytes for each task while all wait.
fn simulate(tasks: u32) -> (f64, f64) {
    let (held, began) = (HELD.load(Relaxed), Instant::now());
    let mut scheduler = graph(tasks);
    let bytes = (HELD.load(Relaxed) - held) as f64 / f64::from(tasks);
    (0..NODES).for_each(|node| scheduler.join(node, NODE));
    let mut spent = began.elapsed();

    let mut nodes: Vec<Admission<()>> = (0..NODES).map(|_| Admission::new(NODE)).collect();
    let (mut ends, mut reports, mut batches) = (BinaryHeap::new(), Vec::new(), Vec::new());
    let (mut rng, mut now, mut succeeded) = (fastrand::Rng::with_seed(1), Duration::ZERO, 0);
    while succeeded < tasks {
        let began = Instant::now();
        reports.drain(..).for_each(|(node, report)| scheduler.report(now, node, &report));
        scheduler.dispatch(now);
        while let Some(notice) = scheduler.next_notice() {
            succeeded += u32::from(matches!(notice, Notice::Ended { .. }));
        }
        batches.extend(std::iter::from_fn(|| scheduler.next_orders()));
        spent += began.elapsed();

        now += ROUND;
        while let Some(&Reverse((end, took, node, task))) = ends.peek()
            && end <= now
        {
            ends.pop();
            nodes[node as usize].release(task);
            let ended = Ended { task, verdict: AttemptResult::Succeeded, took, payload: Vec::new() };
            reports.push((node, FromRunner::Ended(ended)));
            batches.push((node, Vec::new()));
        }
        for (id, orders) in batches.drain(..) {
            let node = &mut nodes[id as usize];
            for order in orders {
                match order {
                    ToRunner::Assign(assignment) => node.push(assignment.task, assignment.need, ()),
                    ToRunner::Recall(task) if node.recall(task).is_some() => {
                        reports.push((id, FromRunner::Returned(task)))
                    }
                    ToRunner::Recall(task) => reports.push((id, FromRunner::Kept(task))),
                    ToRunner::Kill(_) => unreachable!("no task has two copies"),
                }
            }
            while let Some((task, ..)) = node.admit() {
                let took = Duration::from_micros(rng.u64(10_000..100_000));
                ends.push(Reverse((now + took, took, id, task)));
            }
        }
    }
    (spent.as_secs_f64(), bytes)
}

fn main() {
    // Ten small runs take as long as a large one, so a busy machine disturbs both alike.
    let (mut small, mut large, mut bytes) = (f64::MAX, f64::MAX, 0.0);
    for _ in 0..3 {
        small = small.min((0..10).map(|_| simulate(100_000).0).sum::<f64>() / 10.0);
        let (seconds, size) = simulate(1_000_000);
        (large, bytes) = (large.min(seconds), size);
    }
    let (rate, growth) = (1e6 / large, large / small);
    println!(
        "a million tasks on {NODES} nodes: {rate:.0} dispatches a second, {bytes:.0} bytes a waiting task"
    );
    println!("ten times the tasks take {growth:.1} times as long");
    println!("{}", serde_json::json!({"million": large, "tenth": small, "bytes_per_task": bytes}));
}
