# SPDX-License-Identifier: LGPL-2.1-or-later
"""Writes the web server's pages: made-up words with Zipf's frequencies, like prose.

Each page starts with its number and ends with its CRC-32, for clients to check.
"""

import itertools
import random
import sys
import zlib
from pathlib import Path

PAGES = 10_000


def main(directory: Path) -> None:
    rng = random.Random(1)
    syllables = [a + b for a in "bcdfglmnprstv" for b in ("a", "e", "i", "o", "u", "en", "ar")]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 4))) for _ in range(30_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    # Drawing from a long sample is several times quicker than weighting every draw.
    sample = rng.choices(words, cum_weights=weights, k=1 << 18)
    directory.mkdir()
    for number in range(PAGES):
        paragraphs = (" ".join(rng.choices(sample, k=100)) for _ in range(rng.randint(10, 50)))
        body = f"<title>{number}</title>\n" + "".join(f"<p>{text}</p>\n" for text in paragraphs)
        page = f"{body}<!-- {zlib.crc32(body.encode()):08x} -->\n"
        (directory / f"{number}.html").write_text(page)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
