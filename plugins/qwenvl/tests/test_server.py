import base64

import safetensors.torch
import torch

from server.harness import image, image_file, server_thread
from tilewise import AsyncLLM


def test_the_server_answers_alike_to_images_and_to_their_embeddings_with_grids(subject_of):
    subject, files = subject_of("2.5"), [image_file((224, 112)), image_file((56, 168))]

    def part(item, grid):
        tensors = {"image_embeds": item.values, "image_grid_thw": torch.tensor(grid)}
        texts = {name: base64.b64encode(safetensors.torch.save({name: tensor})) for name, tensor in tensors.items()}
        return {"type": "image_embeds", "image_embeds": {name: text.decode() for name, text in texts.items()}}

    embedded = map(part, subject.llm().embed_images(files, use_tqdm=False), [(1, 8, 16), (1, 12, 4)])
    llm = AsyncLLM(subject.checkpoint.folder, dtype="float32", max_model_len=512)
    try:
        with server_thread(llm, set()) as client:
            answer = client.tokens(*map(image, files), "What is this?")
            assert client.tokens(*embedded, "What is this?") == answer
            assert client.tokens(*map(image, files[::-1]), "What is this?") != answer
    finally:
        llm.shutdown()
