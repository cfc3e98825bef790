"""The best classes of many on the CPU: TopClasses, Faiss's flat index, and one read of the centres.

Needs faiss-cpu. The contenders take turns, and each one's median is given in milliseconds.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import faiss
import numpy as np

import arctune
from arctune.ops import centre_codes

BLOCK = 10_000


def unit_vectors(count: int, width: int, shared: float, seed: int) -> np.ndarray:
    """Two of them have a cosine of about `shared`."""
    random, vectors = np.random.default_rng(seed), np.empty((count, width), np.float32)
    common = np.random.default_rng(0).standard_normal(width, np.float32)
    for block in np.split(vectors, range(BLOCK, count, BLOCK)):
        random.standard_normal(dtype=np.float32, out=block)
        block += (shared / (1 - shared)) ** 0.5 * common
        faiss.normalize_L2(block)
    return vectors


def read_once(array: np.ndarray, threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(np.max, np.array_split(array.reshape(-1).view(np.int32), threads)))


def timed(work: Callable[[], object]) -> tuple[float, object]:
    started = time.perf_counter()
    result = work()
    return 1000 * (time.perf_counter() - started), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--top", type=int, default=5)
    parser.add_argument("--shared", type=float, default=0, help="the usual cosine of two vectors")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    faiss.omp_set_num_threads(args.threads)
    centres = unit_vectors(args.classes, args.width, args.shared, 1)
    index = faiss.IndexFlatIP(args.width)
    index.add(centres)
    spent, codes = timed(partial(centre_codes, centres))
    print(f"Faiss {faiss.__version__}; making the codes took {spent:.0f} ms")
    ours = partial(arctune.call, "TopClasses", k=args.top, threads=args.threads)
    for rows in args.rows:
        x = unit_vectors(rows, args.width, args.shared, 2)
        contenders = {
            "Faiss": partial(index.search, x, args.top),
            "float32": partial(ours, x, centres, 1.0),
            "with codes": partial(ours, x, centres, 1.0, *codes),
            "reading float32": partial(read_once, centres, args.threads),
            "reading codes": partial(read_once, codes[0], args.threads),
        }
        rounds = [{k: timed(work) for k, work in contenders.items()} for _ in range(args.rounds)]
        times = {name: statistics.median(each[name][0] for each in rounds) for name in contenders}
        print(f"{rows} rows:", ", ".join(f"{name} {value:.1f}" for name, value in times.items()))
        scores, classes = rounds[0]["Faiss"][1]
        for name in ("float32", "with codes"):
            found = rounds[0][name][1]
            np.testing.assert_allclose(found[0], scores, atol=1e-6)
            same = np.count_nonzero(found[1] == classes)
            speed = times["Faiss"] / times[name]
            print(f"  {name}: {speed:.2f} x Faiss's speed; {same} of {classes.size} classes same")


if __name__ == "__main__":
    main()
