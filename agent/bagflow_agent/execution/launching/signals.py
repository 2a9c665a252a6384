"""Signals, turned into something that `poll` can wait for."""

import os
import signal

# What terminals and batch systems send to every process of a job. The agent decides what follows.
SHUTDOWN_SIGNALS = frozenset(
    {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}
)


def catch_signals() -> None:
    """Catch rather than ignore them, since a task would inherit what is ignored or blocked."""
    for number in signal.valid_signals():
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    for number in (*SHUTDOWN_SIGNALS, signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def open_signal_pipe() -> int:
    """A descriptor from which the number of each caught signal can be read, as a byte."""
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    previous = signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    if previous >= 0:
        os.close(previous)
    return read_end
