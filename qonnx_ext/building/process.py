"""Running a build in a child process, since FINN takes over the working folder, the logging and the environment.

The child leads a process group, which Vivado and FINN's workers join. The whole group ends with the build, and with
the parent, however that ends.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

from qonnx_ext.building.request import BuildResult, Request
from qonnx_ext.errors import InternalError, ModelError

_START_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
OBJECTS_PER_COLLECTION = 200_000  # at Python's 700, scanning the graphs takes a tenth of a build
_CHILDS_END = 3  # the descriptor at which the child finds its connection


def build_in_child(request: Request, progress: Callable[[str], None]) -> BuildResult:
    """Hand the request to a new child, pass its progress on, and return its result or raise its error."""
    connection, childs_end = Pipe()
    with connection:
        with childs_end:
            child = _start(childs_end, connection)
        try:
            connection.send(request)
            answer = _await_answer(child, connection, progress)
        finally:
            for kill in (os.killpg, os.kill):  # a child that has only just started leads no group yet
                with contextlib.suppress(ProcessLookupError):
                    kill(child, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if isinstance(answer, BuildResult):
        return answer
    if answer is None:
        ending = signal.Signals(-status).name if status < 0 else f"status {status}"
        raise ModelError(f"the build's process ended with {ending}; it may have run out of memory")
    error, printed_traceback = answer
    raise error from RuntimeError(f"in the build's process:\n{printed_traceback}")


def _await_answer(
    child: int, connection: Connection, progress: Callable[[str], None]
) -> BuildResult | tuple[BaseException, str] | None:
    """Return None if the child dies. Its workers may outlive it with the connection open, so that is no sure sign."""
    with contextlib.suppress(EOFError, ConnectionResetError):
        while True:
            has_ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
            if connection.poll(timeout=1):
                message = connection.recv()
                if not isinstance(message, str):
                    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # it ends by itself now
                    return message
                progress(message)
            elif has_ended:
                break
    return None


def _start(childs_end: Connection, own_end: Connection) -> int:
    """Start the child, and return its process id."""
    if not _can_fork():
        command = [sys.executable, "-c", _START_CHILD, *map(str, sys.path)]
        os.set_inheritable(childs_end.fileno(), True)
        hand_over = [(os.POSIX_SPAWN_DUP2, childs_end.fileno(), _CHILDS_END)]
        return os.posix_spawn(sys.executable, command, _with_vivados_libraries(), file_actions=hand_over)
    if child := os.fork():
        return child
    gc.freeze()  # the parent's objects are not the child's to finalize
    own_end.close()
    serve(childs_end)


def _can_fork() -> bool:
    """A fork saves the five seconds of importing FINN again, but is safe only without other threads."""
    return "finn.builder.build_dataflow" in sys.modules and threading.active_count() == 1


def _with_vivados_libraries() -> dict[str, str]:
    """Give the environment in which FINN can load Vivado's simulator. A process reads this path only as it starts."""
    if "XILINX_VIVADO" not in os.environ:
        return dict(os.environ)
    folders = [os.environ.get("LD_LIBRARY_PATH"), "/lib/x86_64-linux-gnu", f"{os.environ['XILINX_VIVADO']}/lib/lnx64.o"]
    if "XILINX_HLS" in os.environ:
        folders.append(f"{os.environ['XILINX_HLS']}/lnx64/tools/fpo_v7_1")
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


def serve(connection: Connection | None = None) -> NoReturn:
    """Be the child: build what the parent asks for, and answer."""
    try:
        os.setsid()
        connection = connection or Connection(_CHILDS_END)
        request = connection.recv()
        threading.Thread(target=_end_with_parent, args=[connection], daemon=True).start()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1):  # FINN talks as it is imported, and may wait for a debugger's input
            os.dup2(nowhere, descriptor)
        sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1, encoding="utf-8", errors="backslashreplace")
        connection.send(_answer(request, connection.send))
    except (EOFError, ConnectionError):  # the parent is gone
        pass
    except Exception:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(1)  # after an answer, the parent does not look at the status


def _answer(request: Request, progress: Callable[[str], None]) -> BuildResult | tuple[BaseException, str]:
    try:
        from qonnx_ext.building.run import run_build

        gc.set_threshold(OBJECTS_PER_COLLECTION)
        return run_build(request, progress)
    except (ModelError, InternalError, MemoryError, KeyboardInterrupt) as error:
        return error, traceback.format_exc()
    except Exception as error:
        return InternalError(f"a bug in qonnx_ext: the build failed with {error!r}"), traceback.format_exc()


def _end_with_parent(connection: Connection) -> None:
    """The parent sends nothing after the request, so the connection stirs only when the parent is gone."""
    connection.poll(timeout=None)
    os.killpg(0, signal.SIGKILL)
