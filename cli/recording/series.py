"""Run the program as often as was asked, and put the files in their place."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tracegraph.cli.process import EXIT_ERROR, EXIT_INTERRUPTED
from tracegraph.cli.recording import directory as output
from tracegraph.cli.recording import messages, supervisor
from tracegraph.cli.recording.agent.protocol import Settings
from tracegraph.cli.recording.supervisor import FinishedProgram
from tracegraph.cli.streams import say


def record(
    command: Sequence[str], settings: Settings, directory: Path, runs: int, overwrite: bool
) -> tuple[list[str], int]:
    """Returns the last run's traces to analyse, and the exit code."""
    supervisor.check_command(command)
    target = output.prepare(directory, overwrite)
    is_replacing = target != directory
    if output.holds_other_files(directory):
        say("note", f"{directory} holds other files. Commands given it will read any traces too.")
    outcomes: list[FinishedProgram] = []
    exit_code = 0
    try:
        for number, folder in enumerate(output.run_directories(target, runs), 1):
            if runs > 1:
                say("note", f"run {number} of {runs}")
            folder.mkdir(exist_ok=True)
            outcome = supervisor.run(command, replace(settings, directory=str(folder.absolute())))
            outcomes.append(outcome)
            explanation = messages.explain(outcome, settings, folder)
            if not is_replacing:  # or else it waits until the files have their final names
                _say_all(explanation)
            if exit_code := _exit_code(outcome, explanation):
                break
        is_kept = not is_replacing or (
            len(outcomes) == runs and all(map(messages.is_usable, outcomes))
        )
        if is_replacing and is_kept:
            output.replace_recording(directory, target)
    except BaseException:
        if is_replacing and target.exists():
            output.set_aside(directory, target)
        raise
    aside = None if is_kept else output.set_aside(directory, target)
    folders = output.run_directories(aside or directory, runs)[: len(outcomes)]
    if is_replacing:
        for outcome, folder in zip(outcomes, folders, strict=True):
            _say_all(messages.explain(outcome, settings, folder))
    if not is_kept:
        text = f"the earlier recording in {directory} is kept"
        if aside:
            text += f", since the new one is incomplete. That is in {aside}"
        say("note" if exit_code else "error", f"{text}.")
        exit_code = exit_code or EXIT_ERROR
    names = [status.trace or "" for status in messages.analysable(outcomes[-1])]
    if not names or outcomes[-1].interrupted:
        return [], exit_code
    return output.inputs_for(folders[-1], names), exit_code


def _say_all(explanation: list[messages.Message]) -> None:
    for level, text in explanation:
        say(level, text)


def _exit_code(outcome: FinishedProgram, explanation: list[messages.Message]) -> int:
    if outcome.interrupted:
        return EXIT_INTERRUPTED
    return EXIT_ERROR if any(level == "error" for level, _ in explanation) else 0
