"""ARM's integer dot products, under emulation. It needs qemu-user and gcc-aarch64-linux-gnu."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests import support

ROWS, GROUPS, WIDE = 4, 3, 16
MAIN = """
#include <stdio.h>
#include <string.h>
void TILE(long, long, char *, long, char *, float *, char *, long);
int main(void) {
    static char data[8192];
    static float sums[4][4 * 16];
    if (!fread(data, 1, sizeof data, stdin)) return 1;
    for (int rows = 1; rows <= 4; rows++)
        TILE(rows, 3, data, 120, data + 480, sums[rows - 1], data, 0);
    return !fwrite(sums, sizeof sums, 1, stdout);
}
"""


def stored(bits, generator):
    """Return activations and weights as integer_tile.py lays them out, and their product."""
    half, inputs = 2 ** (bits - 1), generator.integers(-127, 128, (ROWS, GROUPS, 32))
    weights = generator.integers(-half, half, (GROUPS, WIDE, 32))
    inputs[0], weights[:, 0] = -127, -half
    scales, data = 2.0 ** generator.integers(-2, 3, (GROUPS, WIDE)), b""
    for group in inputs.reshape(-1, 32):
        data += group.astype("i1").tobytes() + np.float32(0.5).tobytes()
        data += np.int32(-half * group.sum()).tobytes()
    for group, own in zip(weights + half, scales, strict=True):
        data += (own.astype("f4").view("u4") >> 16).astype("u2").reshape(2, -1).T.tobytes()
        quads = group.reshape(WIDE, 8, 4).transpose(1, 0, 2)
        data += (quads if bits == 8 else quads[::2] + 16 * quads[1::2]).astype("u1").tobytes()
    return data, 0.5 * np.einsum("rgi,goi,go->ro", inputs, weights, scales)


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")),
    reason="needs qemu-aarch64 and aarch64-linux-gnu-gcc",
)
def test_the_tiles_give_exact_products_on_arm():
    script = Path(__file__).with_name("arm_tiles.py")
    assert support.start(script, "tiles.o", "tiles.s", NUMBA_CPU_FEATURES="+neon").wait() == 0
    assert "sdot" in Path("tiles.s").read_text()
    Path("main.c").write_text(MAIN)
    for bits in (8, 4):
        data, wanted = stored(bits, np.random.default_rng(bits))
        for dot in ("dotprod", "portable"):
            build = ["aarch64-linux-gnu-gcc", "-static", f"-DTILE={dot}{bits}", "main.c", "tiles.o"]
            subprocess.run(build, check=True)
            output = subprocess.check_output(["qemu-aarch64", "-cpu", "max", "a.out"], input=data)
            for rows, sums in enumerate(np.frombuffer(output, "f4").reshape(ROWS, ROWS, WIDE), 1):
                np.testing.assert_array_equal(sums[:rows], wanted[:rows])
