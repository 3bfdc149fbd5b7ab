from benchmarks.compare.contestants import meshflow as usual
from meshflow import Connections

build = usual.build


async def read(team, reader):
    async with Connections(fast=True) as connections:
        await usual.read(team, reader, connections=connections)
