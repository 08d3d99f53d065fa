"""The bus's guarantees, between real workers."""

import contextlib
import json
import select
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

import runyard

REPOSITORY = Path(__file__).resolve().parents[2]
PRELUDE = """
import os, signal, sys, threading, time, runyard
rank, attempt = int(os.environ["RUNYARD_RANK"]), int(os.environ["RUNYARD_ATTEMPT"])
def raises(kind, call, *arguments, **keywords):
    try: call(*arguments, **keywords)
    except kind as error: return str(error)
    raise AssertionError("it did not raise")
def peak_mib(pid):
    return int(open(f"/proc/{pid}/status").read().split("VmHWM:")[1].split()[0]) >> 10
"""
# Two workers under one hub, and under two.
BOTH_SHAPES = pytest.mark.parametrize("shape", ["1x2", "2x1"])


@pytest.fixture
def workers(command):
    def start(shape, source, *flags, name="main.py", **how):
        Path(name).write_text(PRELUDE + dedent(source))
        return command("run", "-j", shape, *flags, name, **how)

    return start


def test_outside_a_worker_it_says_how_to_start_one():
    with pytest.raises(runyard.Error, match="runyard run"):
        runyard.bus.connect()


ALL_TO_ALL = """
import socket
bus, got = runyard.bus.connect(), {}
bus.on("n", lambda it, peer: got.setdefault(peer.node_id, []).append(it[0]), with_sender=True)
bus.barrier()
for n in range(3000):
    bus.emit("n", (n, bytes(300_000 if n % 100 == 0 else n)))
bus.barrier()
print(bus.node_id, sorted(got), all(numbers == list(range(3000)) for numbers in got.values()))
"""
HEARD_BY_ALL = ["0 [1, 2, 3] True", "1 [0, 2, 3] True", "2 [0, 1, 3] True", "3 [0, 1, 2] True"]


def test_each_message_arrives_once_and_in_order(workers):
    assert workers("2x2", ALL_TO_ALL).ends() == HEARD_BY_ALL


def test_threads_can_emit_and_receive_beside_handlers(workers):
    source = """
    bus, results = runyard.bus.connect(), []
    bus.on("ask", lambda it: bus.emit(*it))
    def talk(topic):
        for n in range(300):
            bus.emit("ask", (topic, (n, bytes(n * 500))))
            assert bus.receive(topic)[0] == n
        results.append(topic)
    for topic in "abcd": bus.subscribe(topic)
    bus.barrier()
    threads = [threading.Thread(target=talk, args=[topic]) for topic in "abcd"]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
    bus.barrier(); print(*sorted(results))
    """
    assert workers("2x1", source).ends() == ["a b c d"] * 2


def test_emit_goes_to_a_role_a_label_or_a_node(command):
    source = """
    bus, got = runyard.bus.connect(labels=["odd"] * (rank % 2), node_id=10 + rank), []
    bus.on("t", got.append)
    bus.barrier()
    if bus.role == "learner":
        print(bus.peers)
        both = {"role": "judge", "label": "odd"}
        for to in [{}, {"role": "actor"}, {"label": "odd"}, {"node": 12}, both]:
            bus.emit("t", "+".join(to) or "all", **to)
    bus.barrier()
    print(bus.node_id, *got)
    """
    Path("main.py").write_text(PRELUDE + dedent(source))
    roles = {
        # Neither the first, which is over, nor the last, which is yet to come, holds up a barrier.
        "fetch": {"command": ["true"]},
        "actor": {"command": ["main.py"], "procs": 2, "after": ["fetch"]},
        "judge": {"command": ["main.py"], "after": ["fetch"]},
        "learner": {"command": ["main.py"], "after": ["fetch"]},
        "report": {"command": ["true"], "after": ["learner"]},
    }
    Path("job.json").write_text(json.dumps({"roles": roles}))
    assert command("run", "-f", "job.json").ends() == [
        "11 all role label",
        "12 all role node",
        "13 all label role+label",
        "14",
        "[Peer(11, 'actor', ['odd'], attempt=0), Peer(12, 'actor', [], attempt=0), "
        "Peer(13, 'judge', ['odd'], attempt=0)]",
    ]


@pytest.mark.parametrize(
    ("arguments", "heard"),
    [
        ("topology='star'", ["0 [1, 2]", "1 [0]", "2 [0]"]),
        ("topology='alone'", ["0 []", "1 []", "2 []"]),
        ("topology='alone', attach_to=[1] * (rank == 2)", ["0 []", "1 [2]", "2 [1]"]),
    ],
)
def test_topologies(workers, arguments, heard):
    source = f"""
    bus, got = runyard.bus.connect({arguments}), []
    bus.on("t", got.append); bus.barrier(); bus.emit("t", rank); bus.barrier()
    print(rank, sorted(got))
    """
    assert workers("3x1", source).ends() == heard


def test_once_off_receive_and_time_outs(workers):
    source = """
    bus, once, kept, dropped = runyard.bus.connect(), [], [], []
    assert runyard.bus.connect() is bus
    bus.once("a", once.append)
    bus.on("b", kept.append); bus.on("b", dropped.append); bus.off("b", dropped.append)
    bus.subscribe("c"); bus.subscribe("unread")
    if rank == 0:
        print(raises(TimeoutError, bus.receive, "c", timeout=0))
        while "to call barrier()" not in (message := raises(TimeoutError, bus.barrier, 0.05)): pass
        print(message)
        open("go", "w").close()
    while not os.path.exists("go"): time.sleep(0.01)
    bus.barrier()
    if rank == 1:
        for n in range(3):
            for topic in "abc": bus.emit(topic, n)
        for n in range(3): bus.emit("unread", bytes(1 << 20))
    bus.barrier()
    bus.off("b"); bus.off("unread")
    bus.barrier()
    for n in range(20 * rank): bus.emit("b", 9); bus.emit("unread", bytes(1 << 20))
    bus.barrier()
    if rank == 0: print(once, kept, dropped, [bus.receive("c", 0) for _ in range(3)])
    """
    assert workers("2x1", source).ends() == [
        "[0] [0, 1, 2] [] [0, 1, 2]",
        "barrier() has waited 0.05 s for rank 1 to call barrier()",
        "no message on topic 'c' within 0 s",
    ]


def test_mistakes_are_named(workers):
    source = """
    connect, BadInput = runyard.bus.connect, runyard.BadInput
    print(raises(BadInput, connect, topology="ring"))
    print(raises(runyard.Error, connect, attach_to="learner"))
    print(raises(runyard.Error, connect, attach_to="localhost:1"))
    bus = connect()
    print(raises(BadInput, connect, labels="late"))
    print(raises(BadInput, bus.emit, 7))
    print(raises(BadInput, bus.emit, "t", bytes(runyard.bus.MAX_MESSAGE_BYTES + 1)))
    print(raises(BadInput, bus.emit, "t", role="actors"))
    bus.on("t", print)
    print(raises(BadInput, bus.receive, "t"))
    if os.fork() == 0:
        print(raises(runyard.Error, bus.emit, "t"))
        print(raises(runyard.Error, connect))
        sys.exit()
    assert os.wait()[1] == 0
    bus.barrier(); bus.close()
    print(raises(runyard.Error, bus.emit, "t"))
    connect(labels="again").barrier()
    """
    assert workers("1", source).ends() == [
        "`localhost:1` is not an address; write tcp://HOST:PORT or ipc://PATH",
        "a forked process cannot use its parent's bus",
        "a message of 2,147,483,649 bytes passes the limit of 2 GiB; send it in parts",
        "a topic is text of 1 to 1024 bytes, not 7",
        "another process of rank 0 is connected to the bus; a worker has one connection",
        "this run has no role `actors`; it has default",
        "this run has no role `learner`; it has default",
        "this worker is connected already, with other labels; "
        "call connect() with no arguments to get that connection",
        "this worker's connection to the bus is closed",
        "topic 't' can have handlers or be received, but not both",
        "unknown topology 'ring'; use mesh, star or alone",
    ]


def test_arrays_and_tensors_stay_out_of_the_pickle(workers, require):
    source = """
    import numpy as np, torch, tracemalloc
    from runyard.bus._payloads import encode
    torch.manual_seed(0)
    grid = np.arange(4_000_000.0).reshape(2000, 2000)
    large = {"c": grid, "f": grid.T, "t": torch.from_numpy(grid)}
    large["parameter"] = torch.nn.Parameter(torch.ones(9999))
    odd = {
        "column": grid[:, 3], "empty": np.zeros((0, 3)), "objects": np.array([None, "a"]),
        "bf16": torch.rand(7, 5).bfloat16().T, "scalar": torch.tensor(True),
        "none": torch.zeros(0, 2),
        "grad": torch.ones(3, requires_grad=True) * 2, "sparse": torch.eye(3).to_sparse(),
    }
    bus = runyard.bus.connect(); bus.subscribe("t"); bus.barrier()
    if rank == 0:
        tracemalloc.start()
        bus.emit("t", large)
        print("sent with no copy", tracemalloc.get_traced_memory()[1] < 1 << 20)
        print("small pickle", len(encode([large, odd["column"]])[1][2]) < 2000)
        bus.emit("t", odd)
    else:
        for sent in (large, odd):
            for name, got in bus.receive("t").items():
                want = sent[name]
                assert (type(got), got.dtype, got.shape) == (type(want), want.dtype, want.shape)
                if name == "sparse": got, want = got.to_dense(), want.to_dense()
                assert (got == want).all(), name
                if isinstance(got, torch.Tensor): assert got.requires_grad == want.requires_grad
                else: assert got.flags.writeable and got.flags.aligned, name
        print("received")
    """
    run = workers("1x2", source, python=require("RUNYARD_TEST_TORCH_PYTHON"))
    assert run.ends() == ["received", "sent with no copy True", "small pickle True"]


def test_a_message_of_a_gibibyte_arrives(workers):
    source = """
    bus = runyard.bus.connect(); bus.subscribe("t"); bus.barrier()
    if rank == 0: bus.emit("t", bytes(1 << 30) + b"end")
    else: got = bus.receive("t"); print(type(got).__name__, len(got) - (1 << 30), got[-4:])
    """
    assert workers("1x2", source).ends() == [r"bytes 3 b'\x00end'"]


@BOTH_SHAPES
def test_a_slow_receiver_slows_the_sender_in_bounded_memory(workers, shape):
    source = """
    import struct
    bus = runyard.bus.connect(); bus.subscribe("t"); bus.barrier()
    leads = []
    for n in range(300):
        if rank == 0:
            bus.emit("t", bytes(500_000))
            os.symlink(str(n), "draft"); os.replace("draft", "emitted")
        else:
            bus.receive("t"); time.sleep(0.002)
            leads.append(int(os.readlink("emitted")) - n if n else 0)
    print(max(leads, default=0) <= 10, peak_mib("self") < 60, peak_mib(os.getppid()) < 100)
    """
    assert workers(shape, source).ends() == ["True True True"] * 2


@BOTH_SHAPES
def test_latest_gives_the_newest_and_slows_nobody(workers, shape):
    source = """
    bus, seen, busy, done = runyard.bus.connect(), [], threading.Event(), threading.Event()
    def slowly(weights):
        seen.append(weights[0]); busy.wait()
        if weights[0] == 99: done.set()
    bus.subscribe("w", latest=True); bus.subscribe("sent")
    if rank == 1: bus.on("h", slowly, latest=True)
    bus.barrier()
    if rank == 0:
        bus.receive("sent")
        for n in range(100): bus.emit("w", (n, bytes(1 << 20))); bus.emit("h", (n, bytes(1 << 20)))
        bus.emit("sent")
    else:
        # This leaves a request standing, whose answer will be stale.
        raises(TimeoutError, bus.receive, "w", 0)
        bus.emit("sent"); bus.receive("sent"); busy.set(); done.wait()
        print(bus.receive("w", 0)[0], seen[1:], peak_mib("self") < 60)
        raises(TimeoutError, bus.receive, "w", 0)
    """
    assert workers(shape, source).ends() == ["99 [99] True"]


@BOTH_SHAPES
def test_workers_that_flood_each_other_before_they_receive_do_not_deadlock(workers, shape):
    source = """
    bus = runyard.bus.connect(); bus.subscribe("t"); bus.barrier()
    counts = [3000, 1000]
    for n in range(counts[rank]): bus.emit("t", (n, bytes(20_000)))
    bus.barrier()
    print([bus.receive("t")[0] for _ in range(counts[1 - rank])] == list(range(counts[1 - rank])))
    """
    assert workers(shape, source).ends() == ["True"] * 2


@BOTH_SHAPES
def test_handlers_that_answer_a_flood_with_a_larger_one_do_not_deadlock(workers, shape):
    source = """
    bus, answers, done = runyard.bus.connect(), [], threading.Event()
    def take(answer):
        answers.append(answer[0])
        if len(answers) == 400: done.set()
    bus.on("ask", lambda it: bus.emit("answer", (it[0], bytes(300_000))))
    bus.on("answer", take)
    bus.barrier()
    for n in range(400): bus.emit("ask", (n, bytes(100_000)))
    done.wait(); bus.barrier()
    print(answers == list(range(400)), peak_mib("self") < 90)
    """
    assert workers(shape, source).ends() == ["True True"] * 2


@pytest.mark.parametrize("end", ["sys.exit()", "os._exit(0)"])
def test_what_was_emitted_before_an_exit_is_delivered(workers, end):
    source = f"""
    bus, left = runyard.bus.connect(), threading.Event()
    bus.on_leave(lambda peer: left.set()); bus.subscribe("t"); bus.barrier()
    if rank == 0:
        for n in range(2000): bus.emit("t", (n, bytes(1000)))
        {end}
    left.wait()
    print([bus.receive("t", 0)[0] for _ in range(2000)] == list(range(2000)), bus.peers)
    bus.barrier()
    """
    assert workers("2x1", source).ends() == ["True []"]


@pytest.mark.parametrize("shape", ["1x3", "3x1"])
def test_a_killed_worker_rejoins_and_its_peers_are_told(command, shape):
    source = """
    bus, story, done = runyard.bus.connect(), [], threading.Event()
    bus.on_join(lambda peer: peer.node_id == 2 and story.append(f"join{peer.attempt}"))
    bus.on_leave(lambda peer: peer.node_id == 2 and story.append(f"leave{peer.attempt}"))
    bus.on("t", lambda n: (story.append(f"message{n}"), n and done.set()))
    bus.subscribe("unread")
    bus.barrier()
    if rank == 2:
        bus.emit("t", attempt)
        if attempt == 0: bus.receive("unread"); os.kill(os.getpid(), signal.SIGKILL)
        bus.off("unread")
    else:
        # Its death frees a sender that waits for it.
        for _ in range(20): bus.emit("unread", bytes(1 << 20), node=2)
        done.wait(); print(*story)
    bus.barrier()
    """
    Path("main.py").write_text(PRELUDE + dedent(source))
    Path("job.yaml").write_text("{command: [main.py], restarts: 1, restart_scope: worker}")
    told = command("run", "-f", "job.yaml", "-j", shape).ends()
    assert told == ["join0 message0 leave0 join1 message1"] * 2


@pytest.mark.parametrize("victim", ["os.getpid()", "os.getppid()"])
@pytest.mark.parametrize("at", [0, 1])
def test_the_bus_starts_afresh_after_a_lost_worker_or_agent(workers, victim, at):
    source = f"""
    bus = runyard.bus.connect(); bus.subscribe("t"); bus.barrier()
    bus.emit("t", attempt)
    if attempt == 0:
        bus.barrier()
        if rank == {at}: os.kill({victim}, signal.SIGKILL)
        signal.pause()
    print(bus.receive("t"), [peer.attempt for peer in bus.peers])
    bus.barrier()
    """
    assert workers("2x1", source, "--restarts", "1").ends() == ["1 [1]"] * 2


def test_workers_that_are_being_stopped_can_still_meet(workers):
    source = """
    bus, stop = runyard.bus.connect(), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    bus.barrier(); print("running")
    stop.wait(); bus.barrier(); print("saved")
    """
    run = workers("2x1", source)
    assert all("running" in run.stdout.readline() for _ in range(2))
    run.terminate()
    assert run.ends(130) == ["saved"] * 2


def test_an_exception_in_a_handler_fails_the_worker_unless_it_is_taken(workers):
    source = """
    bus, got = runyard.bus.connect(), []
    if "TAKE" in os.environ: bus.on_error(lambda error: got.append(type(error).__name__))
    bus.on("t", lambda n: got.append(1 // n)); bus.barrier()
    if rank == 0: bus.emit("t", 0); bus.emit("t", 1)
    if "TAKE" not in os.environ: threading.Event().wait()
    bus.barrier(); print(*got)
    """
    run = workers("1x2", source)
    run.ends(1)
    assert "cause: rank 1 on node0 exited with status 1: ZeroDivisionError" in run.errors
    assert workers("1x2", source, TAKE="1").ends() == ["", "ZeroDivisionError 1"]


LISTENER = """
bus = runyard.bus.connect(listen=os.environ["AT"]); bus.subscribe("t"); print(bus.address)
joined = threading.Event(); bus.on_join(lambda peer: joined.set()); joined.wait(); bus.barrier()
print([bus.receive("t")[0] for _ in range(30)] == list(range(30)))
"""
DIALLER = """
bus = runyard.bus.connect(attach_to=os.environ["AT"], node_id=7); bus.barrier()
for n in range(30): bus.emit("t", (n, bytes(100_000)))
"""


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:0", "ipc://"])
def test_only_a_run_with_the_secret_can_attach(workers, address):
    secret = {"RUNYARD_BUS_SECRET": "a secret of both runs"}
    listener = workers("1", LISTENER, AT=address, **secret)
    address = listener.stdout.readline().strip()

    trap = "class Trap: __reduce__ = lambda self: (os.mkdir, ('unpickled',))\n"
    stranger = workers(
        "1", trap + DIALLER.replace("(n, ", "(Trap(), "), name="other.py", AT=address
    )
    stranger.ends(1)
    assert f"{address} does not share this run's secret" in stranger.errors
    if address.startswith("tcp"):
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as raw:
            raw.sendall(b"t::cos\nmkdir\n(Vunpickled\ntR.".ljust(44))
            assert raw.recv(100) == b""

    workers("1", DIALLER, name="other.py", AT=address, **secret).ends()
    assert listener.ends() == ["True"]
    assert not Path("unpickled").exists()


def test_a_tcp_connection_that_keeps_breaking_loses_nothing(workers):
    secret = {"RUNYARD_BUS_SECRET": "a secret of both runs"}
    listener = workers("1", LISTENER, AT="tcp://127.0.0.1:0", **secret)
    target = ("127.0.0.1", int(listener.stdout.readline().rpartition(":")[2]))
    cuts = 0
    with socket.create_server(("127.0.0.1", 0)) as relay:
        at = f"tcp://127.0.0.1:{relay.getsockname()[1]}"
        dialler = workers("1", DIALLER, name="other.py", AT=at, **secret)
        while dialler.poll() is None:
            if not select.select([relay], [], [], 0.05)[0]:
                continue
            with relay.accept()[0] as near, socket.socket() as far, contextlib.suppress(OSError):
                far.connect(target)
                room = 450_000
                while room > 0:
                    ready = select.select([near, far], [], [])[0][0]
                    data = ready.recv(room)
                    (far if ready is near else near).sendall(data)
                    room -= len(data) or room
                cuts += 1
    dialler.ends()
    assert listener.ends() == ["True"]
    assert cuts > 5


def test_nodes_of_one_host_use_a_unix_socket_and_listen_on_loopback_only(workers):
    source = """
    bus = runyard.bus.connect(); bus.barrier()
    agent = f"/proc/{os.getppid()}"
    own = {os.readlink(f"{agent}/fd/{fd}")[8:-1] for fd in os.listdir(f"{agent}/fd")}
    def table(name): return [line.split() for line in open(f"{agent}/net/{name}")][1:]
    print(*{row[1].split(":")[0] for row in table("tcp") + table("tcp6") if row[9] in own})
    if any(row[6] in own and "/bus." in row[-1] and row[5] == "03" for row in table("unix")):
        print("accepted")
    bus.barrier()
    """
    assert workers("2x1", source).ends() == ["0100007F", "0100007F", "accepted"]


def test_redis_carries_runs_that_do_not_hear_each_other(workers, redis):
    runs = [
        workers("2x2", ALL_TO_ALL, name=name, RUNYARD_BUS_REDIS=redis.url)
        for name in ("a.py", "b.py")
    ]
    assert [run.ends() for run in runs] == [HEARD_BY_ALL] * 2
    carried = next(
        it for it in redis.call("info", "stats") if it.startswith("total_net_input_bytes")
    )
    assert int(carried.partition(":")[2]) > 2 * 4 * 30 * 300_000
    assert redis.call("dbsize") == ["0"]


def test_redis_loses_nothing_to_dropped_connections_a_restart_or_forged_posts(workers, redis):
    source = """
    bus = runyard.bus.connect(); bus.subscribe("t"); bus.barrier()
    for n in range(sys.maxsize):
        if rank == 0:
            is_last = os.path.exists("stop")
            bus.emit("t", (n, is_last, bytes(5000)))
        else:
            number, is_last, _ = bus.receive("t")
            assert number == n
            if os.path.exists("report"): os.remove("report"); print(n)
        if is_last: break
    """
    run = workers("2x1", source, RUNYARD_BUS_REDIS=redis.url)

    def post_forged():
        for channel in redis.call("pubsub", "channels"):
            assert redis.call("-x", "publish", channel, stdin=b"\1" + bytes(99)) != ["0"]

    faults = [
        post_forged,
        lambda: redis.call("client", "kill", "type", "pubsub"),
        lambda: redis.call("client", "kill", "type", "normal"),
        lambda: (redis.stop(), redis.start()),
        lambda: Path("stop").touch(),
    ]
    for fault in faults:
        # Further than what can have been under way.
        counts = []
        while len(counts) < 2 or counts[-1] < counts[0] + 2000:
            Path("report").touch()
            counts.append(int(run.stdout.readline().split()[1]))
        fault()
    run.ends()


SECRET_WORDS = """
bus = runyard.bus.connect(); bus.subscribe("plain-topic"); bus.barrier()
bus.emit("plain-topic", b"plain-payload" * 100)
print(len(bus.receive("plain-topic")))
"""


def test_another_user_of_redis_sees_no_plain_text(workers, redis):
    with socket.create_connection(("127.0.0.1", redis.port)) as watcher:
        watcher.sendall(b"PSUBSCRIBE *\r\n")
        seen = watcher.recv(1 << 16)
        assert workers("2x1", SECRET_WORDS, RUNYARD_BUS_REDIS=redis.url).ends() == ["1300"] * 2
        redis.call("publish", "end", "no-more-posts")
        while b"no-more-posts" not in seen:
            seen += watcher.recv(1 << 16)
    assert len(seen) > 2600
    assert b"plain-" not in seen


def test_redis_with_tls_checks_the_server_and_shows_a_certificate(workers, redis):
    def certify(name, *flags):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}"]
        words = ["openssl", "req", "-x509", *key, *files, *flags]
        subprocess.run(words, cwd=redis.folder, check=True, capture_output=True)

    certify("authority")
    certify("stranger")
    signed = ["-CA", "authority.pem", "-CAkey", "authority.key"]
    leaf = ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1"]
    certify("server", *signed, *leaf)
    certify("client", *signed, *leaf)
    redis.stop()
    redis.flags = ["--tls-port", str(redis.port + 1), "--tls-ca-cert-file", "authority.pem"]
    redis.flags += ["--tls-cert-file", "server.pem", "--tls-key-file", "server.key"]
    redis.start()
    server, folder = f"rediss://127.0.0.1:{redis.port + 1}", redis.folder
    own = f"ssl_certfile={folder}/client.pem&ssl_keyfile={folder}/client.key"
    url = f"{server}?{own}&ssl_ca_certs={folder}/"

    distrustful = workers("2x1", SECRET_WORDS, name="a.py", RUNYARD_BUS_REDIS=url + "stranger.pem")
    trustful = workers("2x1", SECRET_WORDS, RUNYARD_BUS_REDIS=url + "authority.pem")
    assert trustful.ends() == ["1300"] * 2
    distrustful.ends(1)
    assert "invalid peer certificate" in distrustful.errors
    redis.call("config", "set", "tls-auth-clients", "no")
    system = {"RUNYARD_BUS_REDIS": server, "SSL_CERT_FILE": f"{folder}/authority.pem"}
    assert workers("2x1", SECRET_WORDS, **system).ends() == ["1300"] * 2


def test_redis_errors_name_the_server_and_not_the_password(workers, redis):
    redis.call("config", "set", "requirepass", "correct-horse")
    url = redis.url.replace("//", "//:{}@")
    run = workers("2x1", "runyard.bus.connect()", RUNYARD_BUS_REDIS=url.format("wrong-horse"))
    run.ends(1)
    assert f"the bus cannot use Redis at 127.0.0.1:{redis.port}" in run.errors
    assert "horse" not in run.errors
    source = "runyard.bus.connect(redis=os.environ['URL'] if rank else None).barrier()"
    run = workers("2x1", source, URL=url.format("correct-horse"))
    run.ends(1)
    assert "the workers of this run disagree on Redis" in run.errors


def on_slurm():
    return [REPOSITORY / "testbed/slurm.sh", "exec", "login", "env", "-C", Path.cwd()]


@pytest.mark.parametrize("backend", ["docker", "kubernetes"])
def test_in_containers(workers, require, backend):
    needed = require(
        {"docker": "RUNYARD_TEST_DOCKER", "kubernetes": "RUNYARD_TEST_KUBECONFIG"}[backend]
    )
    flags = ["-b", backend, "--image", "localhost/runyard-base:test"]
    assert workers("2x2", ALL_TO_ALL, *flags, KUBECONFIG=needed).ends() == HEARD_BY_ALL


@pytest.mark.parametrize("backend", ["local", "slurm"])
def test_the_example_learns_and_survives_a_killed_actor(command, require, backend):
    pytest.importorskip("numpy")
    before = on_slurm() if backend == "slurm" and require("RUNYARD_TEST_SLURM") else []
    Path("examples").mkdir()
    for file in (REPOSITORY / "examples").glob("actor_learner.*"):
        shutil.copy(file, "examples")
    path = f"PATH={Path(sys.executable).parent}:/usr/bin:/bin"
    run = command(
        "run", "-b", backend, "-f", "examples/actor_learner.yaml", "-e", path, before=before
    )
    lines = run.ends()
    assert {"actor 1 has left", "actor 1 has joined, attempt 1"} <= set(lines)
    assert any(line.startswith("solved after") for line in lines)
    first = next(line for line in lines if line.startswith("update 0:"))
    assert int(first.split()[-2]) < 40
