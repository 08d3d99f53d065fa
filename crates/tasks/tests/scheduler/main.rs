//! The scheduler and real [`runyard_tasks::Admission`]s, with a fake clock and no processes.

mod cluster;
mod dispatch;
mod faults;
mod open_graph;
mod schedules;
