"""Scores Parquet files on several machines with Ray Data. It needs `pip install "ray[data]"`.

    python examples/ray/score.py sentence-transformers/all-MiniLM-L6-v2 texts.parquet vectors --workers 2

It joins the cluster that RAY_ADDRESS names, or else starts one on this machine. On a cluster, every node must be able
to reach the model, the input and the output folder.
"""

import argparse
import os

import pyarrow as pa
import ray

import ortserve


class Scorer:
    def __init__(self, model: ortserve.Model, column: str) -> None:
        """A pickled model holds only its config, and opens in this worker at its first `predict`."""
        self.model, self.column = model, column

    def __call__(self, batch: pa.Table) -> pa.Table:
        return batch.append_column("prediction", pa.array(self.model.predict(batch[self.column].to_pylist())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("input", help="a Parquet file, or a folder of them")
    parser.add_argument("out", help="a new folder")
    parser.add_argument("--column", default="text")
    parser.add_argument("--workers", type=int, default=2, help="best one for each node")
    options = parser.parse_args()
    if "://" not in options.out and os.path.exists(options.out):
        parser.error(f"{options.out} exists already, and Ray would add these rows to it")

    with ortserve.load(options.model) as model:
        rows = ray.data.read_parquet(options.input).repartition(target_num_rows_per_block=4096)
        rows.map_batches(
            Scorer,
            fn_constructor_args=(model, options.column),
            compute=ray.data.ActorPoolStrategy(size=options.workers),
            # A model uses all the cores of its node. Reserving them would leave Ray none to read with.
            num_cpus=0,
            scheduling_strategy="SPREAD",
            batch_size=1024,
            batch_format="pyarrow",
        ).write_parquet(options.out)
