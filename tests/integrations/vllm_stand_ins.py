"""Stands in for vLLM, which cannot compute without a GPU. TRL's own client and back end run against these.

Both the engine and the server sample from the weights that they are sent, and start with weights of zero.
`tests/cuda/test_vllm_signatures.py` compares every name and signature here with vLLM's source.
"""

import contextlib
import dataclasses
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from trl.generation import vllm_client, vllm_generation
from trl.trainer import distillation_trainer, grpo_trainer


@dataclasses.dataclass
class SamplingParams:
    n: int = 1
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    stop_token_ids: list | None = None
    max_tokens: int = 16
    logprobs: int | None = None
    output_kind: int = 0


@dataclasses.dataclass
class Logprob:
    logprob: float
    rank: int


@dataclasses.dataclass
class SamplingMask:
    token_ids: list


@dataclasses.dataclass
class CompletionOutput:
    token_ids: list
    logprobs: list
    sampling_mask: SamplingMask


class Sampler:
    """Samples with a seed that follows from the prompt and the number of updates, whichever rank or thread asks."""

    def __init__(self, folder):
        self._model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        self.forget_weights()
        self.updates = 0
        self.completions = []

    def forget_weights(self):
        for weight in self._model.parameters():
            weight.zero_()

    def load_weights(self, weights):
        for name, weight in weights:
            self._model.get_parameter(name).copy_(weight.detach())

    def sample(self, prompt, number, params):
        assert (params.repetition_penalty, params.top_p, params.min_p) == (1, 1, 0)
        generator = torch.Generator().manual_seed(hash((*prompt, number, self.updates)) % 2**63)
        output = CompletionOutput([], [], SamplingMask([]))
        for _ in range(params.max_tokens):
            logits = self._model(torch.tensor([prompt + output.token_ids]), use_cache=False).logits[0, -1]
            best = (logits / params.temperature).topk(params.top_k or len(logits))
            candidates, order = best.indices.sort()
            logprobs = best.values[order].log_softmax(0)
            choice = torch.multinomial(logprobs.exp(), 1, generator=generator)
            token = candidates[choice].item()
            output.token_ids.append(token)
            output.logprobs.append({token: Logprob(logprobs[choice].item(), rank=1)})
            output.sampling_mask.token_ids.append(candidates.tolist())
            if token in (params.stop_token_ids or ()):
                break
        self.completions.append(output)
        return output


class LLM:
    """This is one rank's part of an engine. Like a real one, it needs all its ranks to bring the same requests."""

    sampler = None

    def __init__(
        self,
        model,
        *,
        tensor_parallel_size=1,
        gpu_memory_utilization=0.9,
        seed=0,
        trust_remote_code=False,
        return_sampling_mask=False,
        enable_extensible_kv_cache=False,
        **kwargs,
    ):
        assert set(kwargs) == set(ENGINE_ARGUMENTS)
        assert kwargs["distributed_executor_backend"] == "external_launcher"
        assert seed == dist.get_rank() // tensor_parallel_size
        self.sampler.ranks = tensor_parallel_size
        self._group, _ = dist.new_subgroups(tensor_parallel_size)
        self._most_prompts = kwargs["max_num_seqs"]
        self._awake = {"weights", "kv_cache"}
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=self.sampler))
        self.llm_engine = SimpleNamespace(
            model_executor=SimpleNamespace(driver_worker=worker), model_config=SimpleNamespace(max_model_len=4096)
        )

    def generate(self, prompts, sampling_params=None, *, use_tqdm=True):
        assert self._awake == {"weights", "kv_cache"}
        assert len(prompts) <= self._most_prompts
        by_rank = [None] * self.sampler.ranks
        brought = prompts, np.random.randint(2**31)  # vLLM draws the seed of a request from this generator.
        dist.all_gather_object(by_rank, brought, group=self._group)
        assert by_rank.count(brought) == len(by_rank)
        ids = [prompt["prompt_token_ids"] for prompt in prompts]
        outputs = [self.sampler.sample(prompt, number, sampling_params) for number, prompt in enumerate(ids)]
        return [
            SimpleNamespace(prompt_token_ids=prompt, outputs=[output])
            for prompt, output in zip(ids, outputs, strict=True)
        ]

    def reset_prefix_cache(self):
        self.sampler.updates += 1

    def sleep(self, level=1):
        self._awake.clear()
        if level == 2:
            self.sampler.forget_weights()

    def wake_up(self, tags=None):
        self._awake.update(tags)


# `LLM` passes these on to vLLM's `EngineArgs`.
ENGINE_ARGUMENTS = (
    "max_model_len",
    "max_num_seqs",
    "enable_sleep_mode",
    "model_impl",
    "distributed_executor_backend",
    "max_num_batched_tokens",
    "logprobs_mode",
)


class Server(ThreadingHTTPServer):
    """This server on loopback runs in a thread of the first rank, from which it gets weights through a queue.

    With `fault`, a path and "hangs" or "fails", it does so from the second request to that path on.
    """

    def __init__(self, sampler, fault):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.sampler = sampler
        self.fault = fault
        self.paths = []
        self.weights = queue.Queue()
        self.closing = threading.Event()
        self.routes = {
            "/health": dict,
            "/v1/models": lambda: {"data": [{"id": "policy"}]},
            "/server_info": self._info,
            "/get_world_size": lambda: {"world_size": 1},
            "/init_weight_transfer_engine": lambda init_info: {},
            "/start_weight_update": dict,
            "/update_weights": self._update_weights,
            "/finish_weight_update": dict,
            "/reset_prefix_cache": self._reset_prefix_cache,
            "/v1/completions": self._completions,
            "/inference/v1/generate": self._generate,
        }

    def _info(self):
        model_config = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
        return {"vllm_config": {"weight_transfer_config": {"backend": "nccl"}, "model_config": model_config}}

    def _update_weights(self, update_info):
        self.sampler.load_weights((name, self.weights.get(timeout=30)) for name in update_info["names"])
        return {}

    def _reset_prefix_cache(self):
        self.sampler.updates += 1
        return {}

    def _completions(self, model, prompt, return_token_ids, return_tokens_as_token_ids, **options):
        params, choices = SamplingParams(**options), []
        for ids in prompt:
            for number in range(params.n):
                output = self.sampler.sample(ids, number, params)
                logprobs = {
                    "tokens": [f"token_id:{token}" for token in output.token_ids],
                    "token_logprobs": _logprobs_of(output),
                    "top_logprobs": [None] * len(output.token_ids),
                }
                choices.append({"prompt_token_ids": ids, "token_ids": output.token_ids, "logprobs": logprobs})
        return {"choices": choices}

    def _generate(self, request_id, model, token_ids, features, sampling_params):
        params, choices = SamplingParams(**sampling_params), []
        for number in range(params.n):
            output = self.sampler.sample(token_ids, number, params)
            pairs = zip(output.token_ids, _logprobs_of(output), strict=True)
            content = [{"token_id": token, "logprob": logprob, "top_logprobs": []} for token, logprob in pairs]
            mask = output.sampling_mask.token_ids
            choices.append({"token_ids": output.token_ids, "logprobs": {"content": content}, "sampling_mask": mask})
        return {"choices": choices}


def _logprobs_of(output):
    return [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, path = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.paths.append(path)
        has_fault = server.fault and server.fault[0] == path and server.paths.count(path) > 1
        if has_fault and server.fault[1] == "hangs":
            server.closing.wait()
            return
        answer = b"The engine is dead." if has_fault else json.dumps(server.routes[path](**body)).encode()
        self.send_response(400 if has_fault else 200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *args):
        pass


def get_ip():
    return "127.0.0.1"


def trainer_init(init_info):
    return SimpleNamespace(group=SimpleNamespace(), weights=_running_servers[-1].weights)


def packed_nccl_broadcast_producer(iterator, group, src, post_iter_func):
    for item in iterator:
        group.weights.put(post_iter_func(item).clone())


_running_servers = []


@contextlib.contextmanager
def running_server(sampler, fault=None):
    """Yields the server's URL on every rank."""
    with contextlib.ExitStack() as stack:
        url = [None]
        if dist.get_rank() == 0:
            server = stack.enter_context(Server(sampler, fault))
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            _running_servers.append(server)
            for close in (_running_servers.pop, server.shutdown, server.closing.set):
                stack.callback(close)
            url = [f"http://127.0.0.1:{server.server_port}"]
        dist.broadcast_object_list(url)
        yield url[0]


@contextlib.contextmanager
def installed(sampler):
    """Inside the block, TRL finds these stand-ins as the newest vLLM that it supports."""
    connect = vllm_client.VLLMClient.init_communicator
    with contextlib.ExitStack() as stack:
        for module in (vllm_client, vllm_generation, grpo_trainer, distillation_trainer):
            stack.enter_context(mock.patch.object(module, "is_vllm_available", lambda min_version=None: True))
        in_client = {
            "get_ip": get_ip,
            "open_trainer_endpoint": trainer_init,
            "packed_nccl_broadcast_producer": packed_nccl_broadcast_producer,
            **{name: True for name in vars(vllm_client) if name.startswith("_HAS_")},
        }
        stack.enter_context(mock.patch.multiple(vllm_client, create=True, **in_client))
        stack.enter_context(mock.patch.multiple(vllm_generation, create=True, LLM=LLM, SamplingParams=SamplingParams))
        stack.enter_context(mock.patch.object(LLM, "sampler", sampler))
        # TRL refuses to send weights from any other kind of device.
        as_on_gpu = lambda client, device: connect(client, "cuda")  # noqa: E731
        stack.enter_context(mock.patch.object(vllm_client.VLLMClient, "init_communicator", as_on_gpu))
        yield
