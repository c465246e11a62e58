import contextlib
import gc
import io
import time


def seconds(work):
    gc.collect()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


def best(*timers, rounds=5):
    """The least of each timer's results. They take turns, so that a busy machine slows all of them."""
    return [min(times) for times in zip(*([timer() for timer in timers] for _ in range(rounds)), strict=True)]


def fastest(*works, rounds=5):
    return best(*(lambda work=work: seconds(work) for work in works), rounds=rounds)


def show(what, value, unit, parts="", *, most=None, least=None):
    met = (most is None or value <= most) and (least is None or value >= least)
    bound = f"<= {most}" if most is not None else f">= {least}" if least is not None else ""
    target = f"{'ok' if met else 'MISSED'} ({bound})" if bound else ""
    print(f"  {what:<44} {value:>8.2f} {unit:<3} {target:<16} {parts}", flush=True)
