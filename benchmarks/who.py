"""Times `%gpuviz who` beside a trained model with 1,000 modules and a list of 10 million items."""

import time

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

SET_UP = """
import torch
%load_ext gpuviz
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, device="cuda") for _ in range(1000)))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.ones(8, 64, device="cuda")).sum().backward()
optimizer.step()
loss = model(torch.ones(8, 64, device="cuda")).sum()
items = list(range(10_000_000))
"""

shell = InteractiveShell.instance()
shell.run_cell(SET_UP).raise_error()
for _ in range(3):
    wall, cpu = time.perf_counter(), time.process_time()
    with capture_output() as printed:
        shell.run_cell("%gpuviz who").raise_error()
    print(f"{time.perf_counter() - wall:.2f} s, of which {time.process_time() - cpu:.2f} s on the CPU")
print(printed.stdout)
