"""Run by test_arm.py: compile the integer tiles for ARM, into one object file."""

import sys
from pathlib import Path

from llvmlite import binding, ir

from eagle.backends.cpu.kernels.integer_tile import integer_tile
from eagle.backends.cpu.kernels.vectors import INDEX, Vectors

TRIPLE = "aarch64-unknown-linux-gnu"
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
module = ir.Module()
module.triple = TRIPLE
for bits in (8, 4):
    for dot in ("dotprod", "portable"):
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INDEX] * 8), f"{dot}{bits}")
        builder = ir.IRBuilder(function.append_basic_block())
        integer_tile(bits, dot).emit(Vectors(builder), *function.args)
        builder.ret_void()
machine = binding.Target.from_triple(TRIPLE).create_target_machine(features="+neon,+dotprod")
parsed = binding.parse_assembly(str(module))
passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
passes.getModulePassManager().run(parsed, passes)
Path(sys.argv[1]).write_bytes(machine.emit_object(parsed))
Path(sys.argv[2]).write_text(machine.emit_assembly(binding.parse_assembly(str(module))))
