"""The kernel language, the compiler and its caches."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import numpy as np
import pytest

from tests import harness
from tests.cpu.forcing import ALGORITHMS, forced_engine, machines, session_on, suitable
from tests.oracle import PRIMITIVES
from tfconv.engines.cpu import job, pool
from tfconv.engines.cpu.codegen import Routine, compiler, store
from tfconv.engines.cpu.machine import Machine, host
from tfconv.engines.cpu.routines.copy import Copy
from tfconv.engines.cpu.threads import quotas

FOREIGN = {
    "aarch64": Machine.for_target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    "avx512": Machine.for_target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"),
}
ELF_MACHINES = {"aarch64": 183, "avx512": 62}


def call(routine, *arguments, machine=None):
    code = compiler.load(routine, machine or host())
    function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))(code.address)
    return function(*(a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments))


@attrs.frozen
class SumOfOdd(Routine):
    salt: int = 0

    def emit(self, k, stop):
        total = [k.int(0)]
        with k.loop(stop, carry=total) as i, k.when((i % 2).equals(1), carry=total):
            total[0] += i
        return total[0]


@pytest.mark.parametrize("stop", [-3, 0, 1, 2, 11])
def test_loops_and_branches_carry_values(stop):
    assert call(SumOfOdd(), stop) == sum(range(1, stop, 2))


def test_routines_of_one_name_keep_their_own_stored_code():
    def namesake(module, answer):
        members = {"emit": lambda self, k: k.int(answer), "__module__": module}
        return attrs.frozen(type("Answer", (Routine,), members))()

    assert [call(namesake("first", 1)), call(namesake("second", 2))] == [1, 2]


def test_a_run_time_value_has_no_truth_in_python():
    @attrs.frozen
    class Confused(Routine):
        def emit(self, k, number):
            return number if number > 0 else None

    with pytest.raises(TypeError, match="when"):
        call(Confused(), 1)


@pytest.mark.parametrize("machine", [name for name in ("host", "sse2") if name in machines()])
def test_every_half_converts_as_in_numpy(machine):
    def copied(source, dtype):
        target = np.empty(source.shape, dtype)
        copy = Copy(source.dtype, target.dtype)
        call(copy, source, target, source.size, 1, 1, 1, 1, 1, machine=machines()[machine])
        return target

    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        singles = halves.astype(np.float32)
        np.testing.assert_array_equal(copied(halves, np.float32), singles)
        ties = (singles[:-1] + singles[1:]) / 2
        near = np.concatenate([singles, ties, np.nextafter(ties, 0), ties * 1.0001, ties * 2])
        np.testing.assert_array_equal(copied(near, np.float16), near.astype(np.float16))


@pytest.mark.parametrize("target", FOREIGN)
@pytest.mark.parametrize(
    "algorithm",
    [pytest.param(a, marks=() if a == "direct" else pytest.mark.slow) for a in ALGORITHMS[:-1]],
)
def test_kernels_compile_for_other_processors(target, algorithm, monkeypatch):
    pending = [pool.Worker(), job._Entry()]

    def record(team, stages, *sizes):
        pending.extend(stage.routine for stage in stages)
        return job.Job(lambda *arrays: None, 0)

    monkeypatch.setattr(job.Team, "link", record)
    engine, layer = forced_engine(algorithm), suitable(algorithm, dtype="float16")
    session = session_on(engine)
    engine.planner = attrs.evolve(engine.planner, team=job.Team(FOREIGN[target], 2))
    for primitive in PRIMITIVES:
        session.explain(harness.build(layer, primitive, layer.normal_operands()))
    monkeypatch.undo()

    routines = set()
    while pending:
        routines.add(routine := pending.pop())
        pending += routine.callees
    assert len(routines) > 6
    for routine in routines:
        code = compiler.compile_routine(routine, FOREIGN[target])
        assert int.from_bytes(code[18:20], "little") == ELF_MACHINES[target]


class TestStore:
    @pytest.fixture
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setenv("TFCONV_CACHE_DIR", str(tmp_path))
        return tmp_path / "tfconv-kernels"

    def test_stored_code_is_not_compiled_again(self, folder, monkeypatch):
        compiler.load.__wrapped__(SumOfOdd(1), host())
        monkeypatch.setattr(compiler, "compile_routine", None)
        assert call(SumOfOdd(1), 6) == 9

    @pytest.mark.parametrize(
        "damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:99] + b"?" + b[100:]]
    )
    def test_a_damaged_entry_is_rebuilt(self, folder, damage):
        compiler.load.__wrapped__(SumOfOdd(2), host())
        (entry,) = folder.iterdir()
        whole = entry.read_bytes()
        entry.write_bytes(damage(whole))
        compiler.load.__wrapped__(SumOfOdd(2), host())
        assert entry.read_bytes() == whole

    def test_code_is_not_shared_once_the_source_has_changed_since_import(self, monkeypatch):
        version = compiler._generator_version.__wrapped__
        monkeypatch.setattr(compiler, "IMPORTED_AT", float("inf"))
        assert version() == version()
        monkeypatch.setattr(compiler, "IMPORTED_AT", 0)
        assert version() != version()

    def test_an_unusable_folder_is_no_error(self, folder):
        folder.write_text("a file is in the way")
        assert call(SumOfOdd(3), 6) == 9

    def test_a_failed_write_leaves_nothing_behind(self, folder, monkeypatch):
        def refuse(*_):
            raise PermissionError

        monkeypatch.setattr(Path, "replace", refuse)
        assert (call(SumOfOdd(4), 6), list(folder.iterdir())) == (9, [])

    def test_readers_see_whole_entries_among_writers_and_pruning(self, folder, monkeypatch):
        def write_and_read(number):
            store.write(f"key{number % 7}", bytes([number % 7]) * 5000)
            return store.read(f"key{number % 7}") in (None, bytes([number % 7]) * 5000)

        monkeypatch.setattr(store, "MOST_FILES", 5)
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(write_and_read, range(500)))

    @pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX permissions")
    def test_a_folder_that_others_can_write_is_not_trusted(self, folder):
        store.write("key", b"code")
        assert (store.read("key"), folder.stat().st_mode & 0o777) == (b"code", 0o700)
        folder.chmod(0o777)
        assert store.read("key") is None

    def test_it_is_bounded(self, folder, monkeypatch):
        monkeypatch.setattr(store, "MOST_FILES", 10)
        for number in range(50):
            store.write(f"key{number}", b"code")
        assert 0 < len(list(folder.iterdir())) <= 10


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000"}, []),
        ({"cpu.max": "250000 100000"}, [3]),
        ({"pod/cpu.max": "20000 100000", "pod/app/cpu.max": "max 100000"}, [1]),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, [4]),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_container_quotas(tmp_path, files, expected):
    for name, text in {"membership": "0::/pod/app\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(quotas(tmp_path, tmp_path / "membership")) == expected
