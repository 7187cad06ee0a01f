"""Trains a small PyTorch model across as many attempts as it takes, and prints a digest of its weights.

fairq run --time-limit 1h --signal USR1@2m --on-time-limit requeue -- python examples/checkpoint.py state.pt
"""

import hashlib
import os
import signal
import sys
import threading
from pathlib import Path

warned = threading.Event()
# The handler comes before the slow import, since USR1 ends a program that has none.
signal.signal(signal.SIGUSR1, lambda *_: warned.set())

import torch  # type: ignore[import-not-found, unused-ignore]

BATCH = 32
path, steps = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 20_000
torch.manual_seed(0)
inputs = torch.randn(4096, 16)
data = torch.utils.data.TensorDataset(inputs, inputs.sin().sum(dim=1, keepdim=True))
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters())
batches = torch.randint(len(data), (steps, BATCH))

done = 0
if path.exists():
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["random"])
    done = saved["done"]

# With a generator of its own, starting the loader draws nothing from the one that dropout uses.
loader = torch.utils.data.DataLoader(
    data,
    batch_sampler=batches[done:].tolist(),
    num_workers=1,
    generator=torch.Generator(),
    multiprocessing_context="fork",
)
for features, targets in loader:
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(features), targets).backward()
    optimizer.step()
    done += 1
    if warned.is_set():
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "random": torch.get_rng_state()}
        torch.save({**state, "done": done}, path.with_suffix(".new"))
        os.replace(path.with_suffix(".new"), path)
        print(f"saved at step {done}", file=sys.stderr)
        # Any code but 0 says that there is more to do.
        sys.exit(1)

print(hashlib.sha256(b"".join(weights.detach().numpy().tobytes() for weights in model.parameters())).hexdigest())
