"""What is added to a checkpoint after its save: further paths, and files that go to the store in parts."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import xxhash

from ckptd_common.limits import MAX_CHUNK
from ckptd_proto.v1 import sidecar_pb2 as pb

from .._exceptions import Corrupt
from .connection import Sidecar

# By name, the digests of a file's parts. `None` is for one that was removed.
AddedFiles = Mapping[str, Sequence[str] | None]
_PARTS_AT_ONCE = 4


@dataclass(frozen=True)
class Added:
    sidecar: Sidecar
    run: str
    id: str

    def add(self, paths: Iterable[str] = (), gone: Iterable[str] = (), files: AddedFiles | None = None) -> None:
        listed = [pb.AddedFile(name=name, parts=its, is_removed=its is None) for name, its in (files or {}).items()]
        request = pb.AddRequest(run=self.run, checkpoint=self.id, paths=paths, gone=gone, files=listed)
        self.sidecar.call(lambda stub, options: stub.Add(request, **options))

    def give_notice(self, paths: Iterable[str]) -> None:
        """Have retention spare the checkpoint until it has these paths or tags."""
        request = pb.AddRequest(run=self.run, checkpoint=self.id, paths=paths, is_notice=True)
        self.sidecar.notify(lambda stub, options: stub.Add(request, **options))

    def put(self, data: bytes) -> str:
        """Store one part, and return its digest."""
        request = pb.Part(run=self.run, checkpoint=self.id, data=data, digest=xxhash.xxh3_128_hexdigest(data))
        self.sidecar.call(lambda stub, options: stub.PutPart(request, **options))
        return request.digest

    def files(self) -> AddedFiles:
        request = pb.CheckpointRequest(run=self.run, checkpoint=self.id)
        reply = self.sidecar.call(lambda stub, options: stub.Added(request, **options))
        return {file.name: None if file.is_removed else list(file.parts) for file in reply.files}

    def write(self, parts: Sequence[str], path: Path) -> None:
        def fetch(position: int) -> None:
            request = pb.Part(run=self.run, checkpoint=self.id, digest=parts[position])
            data = self.sidecar.call(lambda stub, options: stub.GetPart(request, **options)).data
            if xxhash.xxh3_128_hexdigest(data) != request.digest:
                raise Corrupt(f"a file of checkpoint {self.id} was damaged on its way from the sidecar. Try again.")
            with open(path, "r+b") as file:
                file.seek(position * MAX_CHUNK)
                file.write(data)

        path.write_bytes(b"")
        with ThreadPoolExecutor(_PARTS_AT_ONCE, "ckptd-files") as pool:
            list(pool.map(fetch, range(len(parts))))
