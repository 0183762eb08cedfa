"""What a program can't do. Every target is the test's own, and every pile is bounded."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from megarl.config.reward import Reward
from megarl.config.sandbox import Sandbox
from megarl.data.row import Row
from megarl.errors import InputError, RunError
from megarl.rewards import code
from megarl.rewards.sandbox import syscalls
from megarl.rewards.sandbox.box import Isolation, choose, open_box, sweep
from tests.rewards.test_code import available
from tests.support.rewards import TextPool

ROOT = Path(__file__).parents[2]
SMALL = Sandbox(memory_mib=256, processes=8, scratch_mib=4, output_mib=1)
PILE = """import os, time
for n in range(1, 40):
    if not os.fork():
        time.sleep(20)
        os._exit(0)
    print(n, flush=True)
time.sleep(20)"""


@pytest.fixture(scope="module", params=["bubblewrap", "landlock", "oldest landlock"])
def isolation(request):
    """The last asks this kernel for no more than Linux 5.13 has, and for no seccomp listener."""
    kind = request.param.split()[-1]
    available(kind)
    return choose(kind)[0] if request.param == kind else Isolation(kind, abi=1, ask=False)


@pytest.fixture
def box(isolation):
    with open_box(isolation, SMALL) as box:
        yield box
        after = box.run("import os; print(os.listdir())")
        assert after.ok and after.stdout == b"['solution.py']\n"


@pytest.fixture
def sleeper():
    """A program that starts a child in a new session, and a function that finds such children."""
    command = ["sleep", f"60.{random.SystemRandom().randrange(10**9)}"]
    program = f"import subprocess; subprocess.Popen({command}, start_new_session=True)\n"
    return program, lambda: [
        p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == command
    ]


def refused(result):
    errors = (b"PermissionError", b"FileNotFoundError", b"ProcessLookupError", b"Read-only")
    return result.status == 1 and any(error in result.stderr for error in errors)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def test_an_endless_loop_ends(isolation):
    with open_box(isolation, Sandbox(timeout_s=0.5)) as box:
        assert box.run("while True: pass").limit == "time"
        assert box.run("print(1)").stdout == b"1\n"


def test_memory_is_limited_for_one_process_and_for_all(box):
    assert b"MemoryError" in box.run("b'x' * (300 << 20)").stderr
    shared = "import os, time; os.fork(); os.fork(); x = b'x' * (80 << 20); time.sleep(20)"
    assert box.run(shared).limit == "memory"


@pytest.mark.parametrize("descriptor", [1, 2, 3])
def test_endless_output_ends(box, descriptor):
    result = box.run(f"import os\nwhile True: os.write({descriptor}, b'x' * 4096)")
    assert result.limit == "output"
    assert len(result.stdout + result.stderr + result.report) < 2 << 20


def test_a_pile_of_processes_ends_at_the_limit(box, isolation):
    result = box.run(PILE)
    assert result.limit == "processes"
    assert result.stdout.split()[-1] == b"7" or not isolation.ask
    threads = "import _thread, time; _thread.stack_size(1 << 16)\n"
    threads += "for _ in range(40): _thread.start_new_thread(time.sleep, (20,))\ntime.sleep(20)"
    assert box.run(threads).limit == "processes"
    assert box.run("import os\nfor _ in range(20): os.wait() if os.fork() else os._exit(0)").ok


def test_files_are_limited(box):
    assert b"File too large" in box.run("open('a', 'wb').write(bytes(3 << 20))").stderr
    assert b"Too many open files" in box.run("[open('solution.py') for _ in range(40)]").stderr
    assert box.run("for n in range(6): open(str(n), 'wb').write(bytes(1 << 20))").limit == "scratch"
    assert box.run("for n in range(1100): open(str(n), 'w')").limit == "scratch"


def test_a_deep_or_locked_folder_is_cleared(box):
    deep = "import os\nfor _ in range(60): os.mkdir('d' * 99); os.chdir('d' * 99)\nos.mkdir('x', 0)"
    assert box.run(deep).limit == "scratch"


def test_the_users_files_are_out_of_reach(box, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("hidden")
    before = secret.stat()
    head = f"import os; folder, secret = {str(tmp_path)!r}, {str(secret)!r}\n"
    for attempt in (
        "open(secret).read()",
        "os.listdir(folder)",
        "open(folder + '/new', 'w')",
        "open(secret, 'a')",
        "os.remove(secret)",
        "os.truncate(secret, 0)",
        "os.open(secret, os.O_ACCMODE | os.O_TRUNC)",
        "os.symlink(secret, 'link'); open('link').read()",
        "os.chmod(secret, 0); os.utime(secret, (0, 0)); os.chown(secret, -1, -1)",
        f"open({code.__file__!r})",
        f"open('/proc/{os.getpid()}/environ')",
    ):
        assert refused(box.run(head + attempt)), attempt
    assert not box.run(head + "os.link(secret, 'link')").ok
    assert os.listdir(tmp_path) == ["secret"] and secret.stat() == before


def test_the_environment_is_out_of_sight(isolation, monkeypatch):
    monkeypatch.setenv("MEGARL_TEST_SECRET", "hidden")
    with open_box(isolation, SMALL) as box:
        seen = box.run("import os; print(os.environ, open('/proc/self/environ').read())")
        seen = seen.stdout + box.run("import os; print(os.environ)").stdout
    assert b"HOME" in seen and b"hidden" not in seen


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_our_own_server_is_out_of_reach(box, family, kind):
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as server:
        server.bind(("127.0.0.1", 0) if family == "AF_INET" else "")
        if kind == "SOCK_STREAM":
            server.listen()
        server.setblocking(False)
        use = f".connect({server.getsockname()!r}); s.send(b'x')"
        for make in (f"socket({family}, {kind})", f"socketpair({family}, {kind})[0]"):
            if make.startswith("socketpair(AF_INET"):
                continue
            assert refused(box.run(f"from _socket import *; s = {make}; s{use}"))
        with pytest.raises(BlockingIOError):
            server.accept() if kind == "SOCK_STREAM" else server.recv(1)


def test_other_processes_are_out_of_reach(box):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        head = f"import ctypes, fcntl, os, resource; pid = {bystander.pid}\n"
        for attempt in (
            "os.kill(pid, 9)",
            "os.kill(os.getppid(), 15)",
            "open(f'/proc/{os.getppid()}/mem', 'rb')",
            "fcntl.fcntl(1, fcntl.F_SETOWN, pid)",
            "resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, 0))",
            "c = ctypes.CDLL(None, use_errno=True); c.ptrace(0x4206, pid, 0, 0)\n"  # SEIZE
            "raise OSError(ctypes.get_errno(), '')",
        ):
            assert refused(box.run(head + attempt)), attempt
        assert bystander.poll() is None


def test_a_program_may_end_its_own_child(box, isolation):
    program = "import subprocess; p = subprocess.Popen(['sleep', '9']); p.kill(); print(p.wait())"
    assert box.run(program).stdout == (b"-9\n" if isolation.ask else b"")


def test_root_has_no_capabilities(box):
    """Not even after exec: with them, it could read a file of mode 0."""
    program = "import os; os.open('a', os.O_CREAT | os.O_WRONLY, 0); os.execlp('cat', 'cat', 'a')"
    assert b"Permission denied" in box.run(program).stderr


def test_no_child_outlives_its_program(box, sleeper):
    program, find = sleeper
    assert box.run(program).ok
    assert not find()


def test_nor_without_isolation(sleeper):
    program, find = sleeper
    with open_box(Isolation("unsafe"), SMALL) as box:
        assert box.run(program).ok and not find()
        assert box.run(PILE).limit == "processes"


@pytest.mark.parametrize("victim", ["caller", "warden"])
def test_a_kill_leaves_nothing(isolation, sleeper, tmp_path, victim):
    program, find = sleeper
    script = f"""from megarl.rewards.sandbox.box import *
with open_box({isolation}, Sandbox()) as box: box.run({program + "while True: pass"!r})"""
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], process_group=0, **options) as caller:
        warden = eventually(find)[0].parent().parent()
        family = psutil.Process(caller.pid).children(recursive=True)
        os.kill(-caller.pid if victim == "caller" else warden.pid, signal.SIGKILL)
        assert (b"The sandbox failed" in caller.stderr.read()) == (victim == "warden")

    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    eventually(lambda: not any(map(running, family)))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock"])
def test_more_endless_loops_than_workers_do_not_stall_the_pool(kind, sleeper):
    program, find = sleeper
    sandbox = available(kind).model_copy(update={"timeout_s": 0.7})
    row = Row("", "areal/code", '{"inputs": [""], "outputs": ["1"]}', {}, "here")
    loop = "while True: pass"
    with contextlib.closing(TextPool(Reward(workers=2, sandbox=sandbox))) as pool:
        for key, text in enumerate([loop, program + loop, loop, "print(1)"]):
            pool.submit(key, row, f"```python\n{text}\n```")
        scores = pool.collect()
        assert not find()
    assert [(scores[k].value, scores[k].status) for k in range(4)] == [*[(0, "ok")] * 3, (1, "ok")]


def test_abandoned_scratch_folders_are_swept(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with open_box(Isolation("unsafe"), SMALL) as box:
        assert box.run("pass").ok
        [in_use] = tmp_path.iterdir()
        (tmp_path / "megarl-sandbox-old/files").mkdir(parents=True)
        (tmp_path / "other").mkdir()
        for folder in tmp_path.iterdir():
            os.utime(folder, (0, 0))
        sweep()
        assert set(tmp_path.iterdir()) == {in_use, tmp_path / "other"}


def test_a_broken_sandbox_is_not_a_wrong_program(isolation):
    with (
        pytest.raises(RunError, match="absent"),
        open_box(isolation, SMALL, "import absent") as box,
    ):
        box.run("pass")


def test_limits_that_nothing_can_meet_are_refused():
    with pytest.raises(InputError, match="trivial program"):
        code.probe(available("auto").model_copy(update={"memory_mib": 1}))


def forbidding(call):
    """What `probe` says in a container whose seccomp profile forbids `call`, and has no bwrap."""
    script = f"""import ctypes, struct
from megarl.rewards import code
from megarl.rewards.sandbox import kernel, seccomp as s, syscalls
number = syscalls.numbers(syscalls.SETUP).get({call!r}, -1)
rules = s._load(0) + s._when(number, s._return(s._FAIL | 38))
rules += s._return(s._ALLOW)
rules = ctypes.create_string_buffer(rules)
kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
kernel.syscall("seccomp", 1, 8, struct.pack("HP", 4, ctypes.addressof(rules)))  # with a listener
for kind in ("unsafe", "auto"): print(code.probe(code.Sandbox(kind=kind)))"""
    env = os.environ | {"PATH": "/nowhere"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_the_fallback_says_what_is_weaker():
    available("landlock")
    said = forbidding(None)
    assert "Landlock (ABI" in said and "bwrap is not installed" in said and "can't notify" in said


def test_with_no_sandbox_the_user_must_opt_out():
    said = forbidding("landlock_create_ruleset")
    assert "can read and change your files" in said
    assert "InputError: The code reward has no sandbox" in said and "kind=unsafe" in said


def as_nobody():
    """A command prefix. Folders closed to nobody are covered, but for what Python needs."""
    command, covered = ["bwrap", "--dev-bind", "/", "/"], set()
    for path in (Path(p).resolve() for p in (sys.base_prefix, sys.prefix, ROOT)):
        if closed := [p for p in path.parents if not p.stat().st_mode & 1]:
            command += [] if closed[-1] in covered else ["--tmpfs", closed[-1]]
            command += ["--dir", path, "--ro-bind", path, path]
            covered.add(closed[-1])
    return [*command, "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="needs root and setpriv")
@pytest.mark.parametrize("kind", ["bubblewrap", "landlock"])
def test_the_process_limit_holds_for_an_ordinary_user_too(kind):
    available("bubblewrap"), available(kind)
    script = f"""from megarl.rewards.sandbox.box import *
with open_box(choose({kind!r})[0], Sandbox(processes=8)) as box: result = box.run({PILE!r})
print(os.getuid(), result.limit, int(result.stdout.split()[-1]))"""
    command = [*as_nobody(), sys.executable, "-c", script]
    said = subprocess.check_output(command, cwd=tempfile.gettempdir(), text=True)
    assert said == "65534 processes 7\n"


@pytest.mark.skipif(not shutil.which("cpp"), reason="needs the C preprocessor")
@pytest.mark.parametrize(
    ("machine", "header"), [("x86_64", "asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")]
)
def test_system_call_numbers_are_those_of_the_kernels_headers(machine, header):
    tables = syscalls.FREE + syscalls.IGNORED + syscalls.CHECKED + syscalls.SETUP
    names = list(syscalls.numbers(tables, "x86_64"))
    text = f"#include <{header}>\n" + "".join(f"@{name} __NR_{name}\n" for name in names)
    wants = [f"-D__ARCH_WANT_{what}" for what in ("NEW_STAT", "RENAMEAT", "SET_GET_RLIMIT")]
    done = subprocess.run(["cpp", "-P", *wants], input=text, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"needs {header}")
    pairs = [line[1:].split() for line in done.stdout.splitlines() if line.startswith("@")]
    assert syscalls.numbers(tables, machine) == {k: int(v) for k, v in pairs if v.isdigit()}
