import os
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from indexers.base import crc
from tests.makers.tfrecord import masked_crc


def test_every_length_and_alignment_agrees_with_the_crc32c_package():
    data = np.random.default_rng(0).integers(0, 256, 10 * crc.LANE, np.uint8)
    edges = [lanes * crc.LANE + extra for lanes in (3, 6, 9) for extra in (-1, 0, 1, 8, 13)]
    for start in range(9):
        for size in [*range(40), *edges]:
            ours = crc.masked_crc(data, start, start + size)
            assert ours.to_bytes(4, "little") == masked_crc(data[start : start + size])


def test_a_processor_without_the_instruction_gives_the_same():
    program = (
        "from tests.indexers.base import test_crc as t; assert t.crc.INSTRUCTION is None; "
        "t.test_every_length_and_alignment_agrees_with_the_crc32c_package()"
    )
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.mark.parametrize(
    ("triple", "features", "mnemonic"),
    [("x86_64-unknown-linux-gnu", "+sse4.2,+crc32", "crc32q"), ("aarch64-unknown-linux-gnu", "+crc", "crc32cx")],
)
def test_each_target_compiles_to_its_instruction(triple, features, mnemonic):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(features=features)
    except RuntimeError:
        pytest.skip(f"this LLVM cannot compile for {triple}")
    module, word = ir.Module(), ir.IntType(64)
    function = ir.Function(module, ir.FunctionType(word, [word, word]), "step")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(crc.emit_instruction(builder, *crc.instruction(triple, "generic", features), *function.args))
    assert mnemonic in machine.emit_assembly(llvm.parse_assembly(str(module)))
    assert crc.instruction(triple, "generic", features.replace("+", "-")) is None
