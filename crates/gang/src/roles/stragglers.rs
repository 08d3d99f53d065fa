//! Names the ranks that the others wait for at each step.

use std::f64::consts::SQRT_2;

use runyard_core::event::EventKind;
use runyard_core::steps::{Slowness, Straggler};
use runyard_proto::control::StepShare;

use super::{Roles, WorkContext};

/// How much slower a rank must be to be named, which leaves room for noise below a fifth, and to stay named.
const TO_NAME: f64 = 0.15;
const TO_KEEP: f64 = 0.08;
/// A rank that costs a step less than this share of its time holds nobody up.
const LEAST_COST: f64 = 0.05;
/// By this many standard errors, which chance does not reach in a long run of uneven steps.
const ERRORS_TO_NAME: f64 = 4.0;
const MOST_NAMED: usize = 8;

impl Roles {
    pub(super) fn find_stragglers(&mut self, cx: &mut WorkContext<'_>) {
        let Some(steps) = &cx.cache.progress().steps else { return };
        // Those of a run that has ended stay in its status.
        if self.training().next().is_none() {
            return;
        }
        let role = self.plan.roles.iter().position(|role| role.name == steps.role);
        let peers = self.training().filter(|worker| Some(self.ranks.role_of(worker.mark.rank)) == role);
        let shares = Vec::from_iter(peers.filter_map(|worker| Some((worker.mark.rank, worker.share?))));
        if role.is_none_or(|role| shares.len() < self.ranks.of_role(role).len()) {
            return;
        }
        let known = Vec::from_iter(steps.stragglers.iter().map(|straggler| straggler.rank));
        let found = stragglers(&shares, &known, |rank| self.ranks.place_of(rank).join.address);
        if !found.iter().map(|straggler| straggler.rank).eq(known) {
            cx.cache.write_now(cx.now);
        }
        for straggler in &found {
            if !self.steps.named.contains(&straggler.rank) {
                self.steps.named.push(straggler.rank);
                self.tell(EventKind::Straggling { straggler: straggler.clone() });
            }
        }
        cx.cache.steps_mut().iter_mut().for_each(|steps| steps.stragglers.clone_from(&found));
    }
}

fn stragglers<Host: Eq>(
    shares: &[(u32, StepShare)],
    known: &[u32],
    host: impl Fn(u32) -> Host,
) -> Vec<Straggler> {
    let mut sorted = shares.to_vec();
    sorted.sort_by(|a, b| a.1.own.total_cmp(&b.1.own));
    let Some((usual_rank, usual)) = sorted.get(sorted.len().saturating_sub(1) / 2) else { return Vec::new() };
    let judge = |(rank, share): &(u32, StepShare)| {
        let excess = share.own - usual.own;
        let slower_by = (excess / usual.own.max(1e-6) * 100.0).round() / 100.0;
        let reason =
            if share.data - usual.data > excess / 2.0 { Slowness::Data } else { Slowness::Computing };
        // Which ranks a busy machine keeps waiting is chance. A machine that alone is busy does slow its ranks.
        let is_by_chance = host(*rank) == host(*usual_rank) || usual.queued > LEAST_COST * usual.own;
        let certain = excess - if is_by_chance { share.queued } else { 0.0 };
        let least = if known.contains(rank) {
            TO_KEEP * usual.own
        } else {
            (TO_NAME * usual.own).max(ERRORS_TO_NAME * SQRT_2 * usual.error)
        };
        (certain >= least.max(LEAST_COST * share.whole)).then_some(Straggler {
            rank: *rank,
            slower_by,
            reason,
        })
    };
    shares.iter().filter_map(judge).take(MOST_NAMED).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(ranks: &[(f64, f64)], known: &[u32]) -> Vec<String> {
        let share = |(own, data): &(f64, f64)| StepShare {
            whole: 1.5,
            own: *own,
            data: *data,
            ..StepShare::default()
        };
        let shares = Vec::from_iter((0..).zip(ranks.iter().map(share)));
        stragglers(&shares, known, |_| 0).iter().map(ToString::to_string).collect()
    }

    #[test]
    fn the_rank_that_does_not_wait_is_named_with_what_it_does() {
        assert_eq!(named(&[(1.0, 0.1), (1.2, 0.1)], &[]), ["rank 1 is 20% slower than its peers, computing"]);
        assert_eq!(
            named(&[(1.4, 0.5), (1.0, 0.1), (1.02, 0.1), (0.97, 0.1)], &[]),
            ["rank 0 is 40% slower than its peers, waiting for data"]
        );
    }

    #[test]
    fn uneven_steps_and_waits_for_a_cpu_name_nobody_unless_one_machine_alone_is_busy() {
        let count = |queued: [f64; 2], error, hosts: u32| {
            let share = |own, queued| StepShare { whole: 1.5, own, data: 0.0, queued, error };
            stragglers(&[(0, share(1.0, queued[0])), (1, share(1.4, queued[1]))], &[], |rank| rank % hosts)
                .len()
        };
        assert_eq!([count([0.0, 0.1], 0.02, 1), count([0.0, 0.4], 0.02, 2)], [1, 1]);
        assert_eq!(
            [count([0.0, 0.0], 0.1, 1), count([0.0, 0.4], 0.02, 1), count([0.5, 0.9], 0.02, 2)],
            [0; 3]
        );
    }

    #[test]
    fn noise_and_small_parts_of_a_step_name_nobody() {
        assert_eq!(named(&[(1.0, 0.0), (1.1, 0.0)], &[]).len(), 0);
        assert_eq!(named(&[(1.0, 0.0), (1.1, 0.0)], &[1]).len(), 1);
        assert_eq!(named(&[(0.01, 0.0), (0.05, 0.0)], &[]).len(), 0);
    }
}
