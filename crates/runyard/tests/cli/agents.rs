//! Agents started by hand, with no backend.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use runyard::core::plan::Placement;
use runyard::core::record::{Header, Home, Launch, Record};
use runyard::core::state::{Outcome, Store};
use runyard::core::units::Span;
use runyard::{Job, Plan};

use crate::harness::{Running, Sandbox, eventually};

/// Makes `home/runs/by-hand` in the sandbox's folder.
pub fn two_node_record(sandbox: &Sandbox, program: &[&str], gather_timeout: Duration) -> Record {
    let home = Home::at(sandbox.dir.join("home")).unwrap();
    let record = home.claim("by-hand").unwrap().unwrap();
    let mut job = Job::new(program.iter().copied());
    job.nodes = Some("2".parse().unwrap());
    let mut placement = Placement::new(&sandbox.dir, &sandbox.dir).unwrap();
    placement.gather_timeout = Span(gather_timeout);
    let plan = Plan::new(&job, "by-hand", placement).unwrap();
    record
        .fill(&Header::new("by-hand", "local", sandbox.dir.clone(), Launch::new(0, String::new())), &plan)
        .unwrap();
    record
}

/// A two-node run with its first agent started. Returns where that listens.
fn first_of_two(sandbox: &Sandbox, gather_timeout: Duration) -> (Record, Running, String) {
    let record = two_node_record(sandbox, &["sh", "-c", "echo rank $RANK of $WORLD_SIZE"], gather_timeout);
    let leader =
        sandbox.start(&["agent", "--record", "home/runs/by-hand", "--node", "0", "--listen", "127.0.0.1:0"]);
    let lease = eventually("a leader", || record.store().load().unwrap().state.lease);
    (record, leader, lease.addresses[0].to_string())
}

#[test]
fn an_agent_joins_with_an_endpoint_and_the_secret_alone() {
    let sandbox = Sandbox::new();
    let (record, leader, endpoint) = first_of_two(&sandbox, Duration::from_secs(600));
    // Neither a silent stranger, a noisy one nor another run's agent takes the free place.
    let _silent = TcpStream::connect(&endpoint).unwrap();
    TcpStream::connect(&endpoint).unwrap().write_all(&[b'x'; 100]).unwrap();
    sandbox.write("wrong", "the secret of another run");
    let impostor = sandbox.start(&["agent", "--join", &endpoint, "--secret-file", "wrong"]);
    impostor.wait_for("does not share this run's secret", 1);

    let joined = sandbox.run(&["agent", "--join", &endpoint, "--secret-file", "home/runs/by-hand/secret"]);
    assert_eq!(joined.expect(0).stdout, "[1] rank 1 of 2\n");
    leader.finish().expect(0);
    assert_eq!(record.store().load().unwrap().state.outcome(), Some(&Outcome::Succeeded));
}

#[test]
fn a_relay_between_two_agents_sees_no_plain_text() {
    let sandbox = Sandbox::new();
    let (_record, leader, endpoint) = first_of_two(&sandbox, Duration::from_secs(600));
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = relay.local_addr().unwrap().to_string();
    let joined = sandbox.start(&["agent", "--join", &address, "--secret-file", "home/runs/by-hand/secret"]);
    let (near, far) = (relay.accept().unwrap().0, TcpStream::connect(endpoint).unwrap());
    let pass = |mut from: &TcpStream, mut to: &TcpStream| {
        let (mut seen, mut block) = (Vec::new(), [0; 4096]);
        while let Ok(count @ 1..) = from.read(&mut block) {
            seen.extend(&block[..count]);
            let _ = to.write_all(&block[..count]);
        }
        let _ = to.shutdown(Shutdown::Write);
        seen
    };
    let seen = std::thread::scope(|scope| {
        let back = scope.spawn(|| pass(&far, &near));
        [pass(&near, &far), back.join().unwrap()]
    });
    assert_eq!(joined.finish().expect(0).stdout, "[1] rank 1 of 2\n");
    leader.finish().expect(0);
    for bytes in seen {
        // The greeting starts with runyard's name.
        let longest_text = bytes[8..].split(|byte| !(b' '..=b'~').contains(byte)).map(<[u8]>::len).max();
        assert!(bytes.len() > 200 && longest_text < Some(32), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn a_node_that_never_comes_is_named() {
    let sandbox = Sandbox::new();
    let (record, leader, _) = first_of_two(&sandbox, Duration::from_secs(1));
    leader.finish().expect(125);
    let state = record.store().load().unwrap().state;
    assert_eq!(
        state.outcome().unwrap().cause().unwrap().message,
        "1 of 2 nodes did not join within 1s: node 1"
    );
}
