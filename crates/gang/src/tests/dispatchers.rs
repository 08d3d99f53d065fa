//! Stand-ins for the leaders' dispatchers, which check that no task could be running twice.

use std::collections::HashMap;
use std::time::Duration;

use runyard_core::state::Outcome;

use super::world::{Happening, World};
use crate::{DispatcherCommand, DispatcherEvent, Input};

/// How long one leader needs for all tasks.
const WORK: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Dispatchers {
    /// Of each agent's last dispatcher.
    epochs: HashMap<usize, u64>,
    /// The epoch under which each node's last runner was admitted.
    admissions: HashMap<u32, u64>,
}

impl World {
    pub fn dispatch(&mut self, agent: usize, command: DispatcherCommand) {
        if let DispatcherCommand::Begin { epoch, .. } = command {
            self.dispatchers.epochs.insert(agent, epoch);
        }
        let (seed, epoch) = (self.seed, self.dispatchers.epochs[&agent]);
        let news = |news| Happening::Input(agent, Input::Dispatcher(epoch, news));
        let live = self.workers.iter().filter(|(_, runner)| runner.alive);
        let mut live = live.map(|(node, _)| (*node, self.dispatchers.admissions[node]));
        match command {
            DispatcherCommand::Begin { .. } => {
                self.at(self.time + WORK, news(DispatcherEvent::End(Box::new(Outcome::Succeeded))))
            }
            DispatcherCommand::Admit { node, .. } => {
                assert!(
                    live.all(|(_, theirs)| theirs == epoch),
                    "seed {seed}: two leaders have tasks running"
                );
                self.dispatchers.admissions.insert(node, epoch);
            }
            DispatcherCommand::Lose(node) => {
                assert!(
                    !live.any(|runner| runner == (node, epoch)),
                    "seed {seed}: running tasks were given to others"
                )
            }
            DispatcherCommand::Close => self.soon(news(DispatcherEvent::Closed)),
            DispatcherCommand::Drain(_)
            | DispatcherCommand::AllocationLeft(_)
            | DispatcherCommand::Abandon => {}
        }
    }
}
