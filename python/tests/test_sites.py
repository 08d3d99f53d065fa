import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import runyard

TEAM = r"""
default: {reference_dir: /usr, dataset_mappers: {'^/old/(\w+)': '/new/\1'}, partitions: {team: a}}
far: {reference_dir: /gone}
"""


@pytest.fixture
def team_file(project):
    path = project / "config/teams/default.yaml"
    path.parent.mkdir(parents=True)
    path.write_text(TEAM)
    return path


def test_without_a_team_file_paths_stay():
    site = runyard.site()
    assert (site.cluster, site.backend, site.path(Path("/old/a"))) == ("default", "local", "/old/a")
    with pytest.raises(runyard.BadInput, match="no reference folder"):
        site.path("//reference/a")


def test_a_site_keeps_mapping_after_its_file_has_gone(team_file):
    site = runyard.site()
    team_file.unlink()
    assert (site.reference_dir, site.partitions) == ("/usr", {"team": "a"})
    for path, mapped in [
        ("//reference/é", "/usr/é"),
        ("/old/a\nb", "/new/a\nb"),
        ("", ""),
        ("-", "-"),
    ]:
        assert site.path(path) == mapped
    assert site.path("/old/a/\udcff") == "/new/a/\udcff"
    assert pickle.loads(pickle.dumps(site)).path("/old/a") == "/new/a"


def test_errors_name_the_cause_and_spoil_no_later_path(team_file):
    with pytest.raises(runyard.BadInput, match="use one of: default, far"):
        runyard.site("near")
    site = runyard.site("far")
    for _ in range(2):
        with pytest.raises(runyard.BadInput, match="/gone does not exist"):
            site.path("//reference/a")
        assert site.path("//referenced") == "//referenced"


def test_threads_and_forks_get_their_own_answers(team_file):
    site = runyard.site()

    def check(who):
        assert all(site.path(f"/old/{who}/{n}") == f"/new/{who}/{n}" for n in range(500))

    check("first")
    forks = [multiprocessing.get_context("fork").Process(target=check, args=[n]) for n in range(2)]
    for fork in forks:
        fork.start()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, "abc"))
    for fork in forks:
        fork.join()
    assert [fork.exitcode for fork in forks] == [0, 0]


def test_a_worker_keeps_its_executor_and_does_without_a_runs_dir_that_its_node_lacks(
    team_file, command, tmp_path
):
    team_file.write_text("default: {backend: kubernetes, runs_dir: /proc/none}")
    Path("worker.py").write_text("""
import os, runyard
del os.environ["RUNYARD_HOME"]
with runyard.Executor() as pool:
    print(pool.submit(abs, -1).result(), pool.run.status().backend, runyard.site().runs_dir)
""")
    worker = command("run", "-b", "local", "worker.py", XDG_STATE_HOME=str(tmp_path))
    assert worker.ends() == [f"1 local {tmp_path}/runyard"]
