"""Changes the allocator's settings in a running process, through whichever private function this torch has."""

import torch

change = getattr(torch._C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)
