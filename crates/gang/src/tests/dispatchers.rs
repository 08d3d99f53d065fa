//! Stand-ins for the leads' dispatchers, which check that no task could be running twice.

use std::collections::HashMap;
use std::time::Duration;

use runyard_core::state::Outcome;

use super::world::{Happening, World};
use crate::{Duty, Input, News};

/// How long one lead needs for all tasks.
const WORK: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Dispatchers {
    /// Of each agent's last dispatcher.
    epochs: HashMap<usize, u64>,
    /// The epoch under which each node's last runner was admitted.
    admissions: HashMap<u32, u64>,
}

impl World {
    pub fn dispatch(&mut self, agent: usize, duty: Duty) {
        if let Duty::Begin { epoch, .. } = duty {
            self.dispatchers.epochs.insert(agent, epoch);
        }
        let (seed, epoch) = (self.seed, self.dispatchers.epochs[&agent]);
        let news = |news| Happening::Input(agent, Input::Dispatcher(epoch, news));
        let live = self.workers.iter().filter(|(_, runner)| runner.alive);
        let mut live = live.map(|(node, _)| (*node, self.dispatchers.admissions[node]));
        match duty {
            Duty::Begin { .. } => self.at(self.time + WORK, news(News::End(Box::new(Outcome::Succeeded)))),
            Duty::Admit { node, .. } => {
                assert!(live.all(|(_, theirs)| theirs == epoch), "seed {seed}: two leads have tasks running");
                self.dispatchers.admissions.insert(node, epoch);
            }
            Duty::Lose(node) => {
                assert!(
                    !live.any(|runner| runner == (node, epoch)),
                    "seed {seed}: running tasks were given to others"
                )
            }
            Duty::Close => self.soon(news(News::Closed)),
            Duty::Drain(_) | Duty::AllocationLeft(_) | Duty::Abandon => {}
        }
    }
}
