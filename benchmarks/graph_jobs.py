"""Jobs replayed as CUDA graphs, which leaves the host out of their times."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from .harness import Job, Jobs, Peer, Run
from .model_jobs import segmenter, unet_on_built_maps
from .scenes import Scenes
from .sparse_jobs import DEEP_LAYERS, convolution

WARM_UP_CALLS = 2  # in which maps are built, and libraries make their workspaces


def _captured(run: Run) -> Run:
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UP_CALLS):
            run()
    with torch.cuda.graph(graph, stream=side):
        result = run()

    def replay(owner: Run = run) -> Any:  # a graph does not keep its inputs alive, so this keeps their owner
        graph.replay()
        return result

    return replay


def _replayed(device: torch.device, make: Callable[[], Job]) -> Job:
    job = make()
    if device.type != "cuda":  # a rehearsal
        return job

    def replayed_peer(peer: Peer) -> Peer:
        return replace(peer, prepare=lambda module: _captured(peer.prepare(module)))

    ours = cache(partial(_captured, job.ours))
    peers = {name: replayed_peer(peer) for name, peer in job.peers.items()}
    return replace(job, ours=lambda: ours()(), peers=peers)


def jobs(scenes: Scenes) -> Jobs:
    if scenes.rows_for != "cuda":
        return
    makers = {
        "SparseUNet training step, built maps": partial(unet_on_built_maps, scenes, training=True),
        "SparseUNet inference, built maps": partial(unet_on_built_maps, scenes, training=False),
        "PointNet2Segmenter inference, 8x4096": partial(segmenter, scenes, training=False),
    }
    for scene, channels in [("sweep", 32), ("sweep", 64), ("sweep", 128), *DEEP_LAYERS]:
        makers[f"Convolution with backward, {scene}, {channels} channels"] = partial(
            convolution, scenes, scene, channels
        )
    for name, make in makers.items():
        yield f"Graph: {name}, float16", partial(_replayed, scenes.device, partial(make, precision="float16"))
