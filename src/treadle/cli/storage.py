"""`treadle cache`: showing or clearing the cache of compiled code."""

from treadle import cache


def _amount(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def show() -> None:
    status = cache.status()
    state = "on" if status.enabled else "off, as TREADLE_CACHE says"
    if status.enabled and status.problem:
        state = f"nothing can be stored: {status.problem}"
    print(f"state    {state}")
    print(f"folder   {status.folder or 'none; set TREADLE_CACHE_DIR'}")
    print(f"entries  {status.entries:,}")
    print(f"size     {_amount(status.size)} of at most {_amount(status.limit)}")


def clear() -> None:
    count = cache.clear()
    print(f"removed {count:,} {'entry' if count == 1 else 'entries'}")
