"""Times each of several calls of a compiler: FOLDER COMMAND SOURCE FIRST_NUMBER CALLS."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def main(folder: str, command: str, source: str, first_number: str, calls: str) -> None:
    seconds, path = [], Path(folder, command.split()[-1])
    for number in range(int(first_number), int(first_number) + int(calls)):
        path.write_text(source.replace("NUMBER", str(number)))
        os.utime(path, (0, 0))
        time.sleep(0.15)  # ccache's direct mode passes over a file that has only just changed
        started = time.perf_counter()
        subprocess.run(command.split(), cwd=folder, check=True)
        seconds.append(time.perf_counter() - started)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
