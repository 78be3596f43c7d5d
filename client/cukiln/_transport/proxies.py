"""Which proxy, if any, the environment names for a host."""

import os


def proxy_for(scheme: str, host: str) -> str | None:
    if f"{scheme}_proxy" not in map(str.lower, os.environ):
        return None  # spares the import
    from urllib.request import getproxies, proxy_bypass

    if not (proxy := getproxies().get(scheme)) or proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
