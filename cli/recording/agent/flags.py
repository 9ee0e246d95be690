"""Empty files in the control directory, each saying that something has happened in some process."""

import os

# The agent lies in CONTROL/site-packages/_tracegraph_agent.
CONTROL = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

PYTHON_STARTED = "python-started"
TORCH_IMPORTED = "torch-imported"
OPTIMIZER_CREATED = "optimizer-created"
STEPPED_IN_BACKWARD = "stepped-in-backward"
SOME_FINISHED = "some-finished"
STOPPING = "stopping"  # the one flag that tracegraph sets and the agent reads


def set_flag(name: str, control: str = CONTROL) -> None:
    try:  # noqa: SIM105 (importing contextlib would slow the start of every Python)
        open(os.path.join(control, name), "w").close()
    except OSError:
        pass  # the program has outlived tracegraph


def is_set(name: str, control: str = CONTROL) -> bool:
    return os.path.exists(os.path.join(control, name))
