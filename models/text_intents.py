"""Teaches a sentence encoder your intents, from a table of texts and labels."""

import argparse

import arctune

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="CSV, TSV or JSON Lines")
    parser.add_argument("test", help="the same, for the report")
    parser.add_argument("--backbone", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--tune", default="auto", help="or projection, lora, last:N, all")
    parser.add_argument("--out", default="intents.onnx")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    report = arctune.finetune(
        args.train,
        args.out,
        backbone=args.backbone,
        eval=args.test,
        tune=args.tune,
        device=args.device,
    )
    print(report.to_text())
