"""Has a helper that inherits its handler, says who gets USR1, and exits with its first argument once it has."""

import os
import signal
import sys
import time

main, warned = os.getpid(), []
signal.signal(signal.SIGUSR1, lambda *_: warned.append(1) if os.getpid() == main else print("the helper was signalled"))
helper = os.fork()
if helper == 0:
    while os.getppid() == main:
        time.sleep(0.01)
    os._exit(0)
print("began", os.environ["FAIRQ_ATTEMPT"])
while not warned:
    time.sleep(0.01)
print("saved; the helper", "lives" if os.waitpid(helper, os.WNOHANG) == (0, 0) else "is dead")
sys.exit(int(sys.argv[1]))
