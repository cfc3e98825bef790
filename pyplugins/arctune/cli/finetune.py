"""`arctune finetune`."""

import argparse
import json
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any

from arctune.cli import data_flags, preprocess_flags
from arctune.errors import ArctuneError
from arctune.train import job
from arctune.train.distributed.mpi_world import TIMEOUT, launched_ranks, sharded
from arctune.train.distributed.world import SINGLE_PROCESS, World
from arctune.train.preparation import Request
from arctune.train.settings import Settings
from arctune.utils.files import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backbone", metavar="MODEL", help="ONNX file, folder or Hugging Face id")
    add("--start-from", metavar="FILE.onnx", help="a classifier to go on training")
    add("--train", required=True, metavar="DATA", help="texts, images or feature vectors")
    add("--eval", metavar="DATA", help="data to score the exported model on")
    add("--eval-labels-file", metavar="FILE", help="as --labels-file, for --eval")
    add("--out", required=True, type=Path, metavar="FILE.onnx", help="the trained model")
    add("--embedding-out", type=Path, metavar="FILE.onnx", help="also write the backbone alone")
    add("--device", default="cpu", help="cpu (default), cuda, cuda:N or tensorrt")
    add("--json", action="store_true", help="print the report as one JSON object")
    add("--report", type=Path, metavar="FILE.html", help="also write the report as a web page")
    add("--quiet", action="store_true", help="show no progress bars")

    add = parser.add_argument_group("checkpoints").add_argument
    add("--checkpoint", type=Path, metavar="FILE", help="keep it here (OUT.checkpoint, removed)")
    add("--checkpoint-seconds", type=float, metavar="S", help="between saves (60 or more)")
    add("--resume", action="store_true", help="go on from the checkpoint, if there is one")

    add = parser.add_argument_group("under mpiexec").add_argument
    add(
        "--rank-timeout",
        type=float,
        default=TIMEOUT,
        metavar="S",
        help=f"the longest wait for another rank ({TIMEOUT:g})",
    )

    group = parser.add_argument_group("training")
    for setting in fields(Settings):
        group.add_argument(f"--{setting.name.replace('_', '-')}", **_flag(setting))
    data_flags.add_data_flags(parser)
    preprocess_flags.add_preprocess_flags(parser)


def run(args: argparse.Namespace) -> int:
    world = SINGLE_PROCESS
    try:
        with (
            sharded(timeout=args.rank_timeout)
            if launched_ranks() > 1
            else nullcontext(SINGLE_PROCESS) as world
        ):
            _run(args, world)
    except (ArctuneError, OSError, KeyboardInterrupt) as error:
        if world.rank == 0:
            raise
        return 130 if isinstance(error, KeyboardInterrupt) else 1  # rank 0 gives the reason
    return 0


def _run(args: argparse.Namespace, world: World) -> None:
    request = Request(
        train=args.train,
        eval=args.eval,
        eval_labels_file=args.eval_labels_file,
        backbone=args.backbone,
        start_from=job.as_path(args.start_from),
        out=args.out.expanduser(),
        embedding_out=job.as_path(args.embedding_out),
        also_written=[args.report],
        checkpoint=job.as_path(args.checkpoint),
        checkpoint_seconds=args.checkpoint_seconds,
        resume=args.resume,
        device=args.device,
        progress=not args.quiet,
        read=data_flags.read_options(args),
        preprocess=preprocess_flags.preprocess_options(args),
        settings=Settings(**{s.name: getattr(args, s.name) for s in fields(Settings)}),
    )
    report = job.run(request, world)
    if world.rank > 0:
        return
    print(json.dumps(report.to_dict()) if args.json else report.to_text())
    if args.report:
        with replacing(args.report) as draft:
            draft.write_text(report.to_html(), encoding="utf-8")


def _flag(setting: Any) -> dict[str, Any]:
    rules, default = setting.metadata, setting.default
    text = rules["help"] if default in (None, ()) else f"{rules['help']} ({default})"
    flag = {"default": default, "help": text}
    if rules["kind"] is bool:
        return {**flag, "action": argparse.BooleanOptionalAction}
    if rules.get("many"):
        flag.update(nargs="+", action="extend", default=[])
    if "choices" in rules:
        return {**flag, "choices": rules["choices"]}
    metavar = {int: "N", float: "X", str: "NAME"}[rules["kind"]]
    return {**flag, "type": rules["kind"], "metavar": metavar}
