//! Two hosts whose names and addresses are as awkward as on real clusters.

use crate::agents::two_node_record;
use crate::harness::{Finished, Sandbox};
use crate::torch::with_torch;

/// Joins this host to a second by a link `data`, with the given addresses. Each also has the same private address on
/// another interface, as hosts with Docker do, and a name that leads to 127.0.1.1.
const HOSTS: &str = r#"#!/bin/bash -e
PATH=$PATH:/usr/sbin:/sbin
node=$1 addresses=("$2" "$3")
hostname host$node
ip link set lo up
ip link add bridge type bridge
ip address add 10.99.9.1/24 dev bridge
ip link set bridge up
if [ $node = 0 ]; then
  printf '127.0.0.1 localhost\n127.0.1.1 host0 host1\n' > hosts
  mount --bind hosts /etc/hosts
  ip link add data type veth peer name other
  unshare --net --uts "$0" 1 "${@:2}" &
  until [ -e second ]; do sleep 0.01; done
  ip link set other netns $! name data
else
  touch second
  until ip link show data >/dev/null 2>&1; do sleep 0.01; done
fi
ip address add ${addresses[$node]} dev data $([[ $2 != *:* ]] || echo nodad)
ip link set data up
"$RUNYARD" agent --record home/runs/by-hand --node $node "${@:4}"
wait
[ $node = 1 ] || RUNYARD_HOME=home "$RUNYARD" logs by-hand
"#;

fn on_two_hosts(sandbox: &Sandbox, program: &[&str], arguments: &str) -> Finished {
    two_node_record(sandbox, program, std::time::Duration::from_secs(120));
    sandbox.write("hosts.sh", HOSTS);

    sandbox.shell(&format!("unshare --map-root-user --net --uts --mount ./hosts.sh 0 {arguments}")).finish()
}

#[test]
#[ignore = "needs namespaces"]
fn master_addr_is_an_address_that_the_other_host_has_reached() {
    for (arguments, master) in [
        ("10.99.1.1/24 10.99.1.2/24", "10.99.1.1"),
        ("fd00::1/64 fd00::2/64", "fd00::1"),
        ("10.99.1.1/24 10.99.1.2/24 --listen data", "10.99.1.1"),
    ] {
        let show = ["sh", "-c", "echo $MASTER_ADDR $GLOO_SOCKET_IFNAME"];
        let finished = on_two_hosts(&Sandbox::new(), &show, arguments);
        assert_eq!(
            finished.expect(0).sorted_lines(),
            [format!("[0] {master} data"), format!("[1] {master} data")]
        );
    }
}

#[test]
fn an_interface_that_a_node_lacks_is_named() {
    let sandbox = Sandbox::new();
    two_node_record(&sandbox, &["true"], std::time::Duration::from_secs(120));
    sandbox
        .run(&["agent", "--record", "home/runs/by-hand", "--listen", "ib7"])
        .expect(125)
        .says("no interface `ib7`");
}

#[test]
#[ignore = "needs PyTorch and namespaces"]
fn gloo_works_where_host_names_lead_to_loopback() {
    let sandbox = with_torch();
    let code = "import torch, torch.distributed as d; d.init_process_group('gloo'); t = torch.ones(1); d.all_reduce(t); print('sum', t.item()); d.destroy_process_group()";
    let finished = on_two_hosts(&sandbox, &["python3", "-c", code], "10.99.1.1/24 10.99.1.2/24");
    assert_eq!(finished.expect(0).stdout.matches("sum 2.0").count(), 2);
}
