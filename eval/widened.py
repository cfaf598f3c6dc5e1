"""Runs a Python command with bf16 linear layers computed in fp32 and rounded back.

That is what bf16 hardware does, and on a CPU that has none it is several times as fast as torch's own bf16.

Usage: python eval/widened.py -m kvpop eval --dtype bfloat16 ...   or   python eval/widened.py SCRIPT.py ...
"""

import runpy
import sys

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary


class Widened(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.copies = WeakIdKeyDictionary()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not functional.linear or args[0].dtype != torch.bfloat16:
            return func(*args, **(kwargs or {}))
        inputs, weight, *bias = args
        if weight not in self.copies:
            # In oneDNN's own order, a few rows cost little more than one.
            self.copies[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.detach().float(), 32)
        bias = next((each.float() for each in bias if each is not None), None)
        return torch.ops.mkldnn._linear_pointwise(
            inputs.float(), self.copies[weight], bias, "none", [], ""
        ).bfloat16()


if __name__ == "__main__":
    module = sys.argv[1] == "-m"
    sys.argv = sys.argv[1 + module :]
    with Widened():
        (runpy.run_module if module else runpy.run_path)(sys.argv[0], run_name="__main__")
