import test from "ava";
import { RankStoppedError } from "../../dist/lib/common/process-group.js";
import { detectLaunch, selectVisibleDevice } from "../../dist/lib/distributed/launch.js";
import { mapInOrderOnRanks } from "../../dist/lib/rollout/in-order.js";
import { createRanks } from "../support/ranks.js";

test("shards concatenate to the input and differ in length by at most 1", (t) => {
  for (let length = 0; length < 12; length++) {
    const items = Array.from({ length }, (_, index) => index);
    const shards = createRanks(5).map((ranks) => ranks.getLocalShard(items));
    t.deepEqual(shards.flat(), items);
    t.true(shards.every((shard) => Math.abs(shard.length - length / 5) < 1));
  }
});

test("each item is processed once, and every rank gets all results in order", async (t) => {
  const items = [..."abcdefghijklmn"];
  let callCount = 0;
  const processItem = async (item, index) => {
    callCount++;
    return item + index;
  };
  const collectResults = (ranks) =>
    Array.fromAsync(mapInOrderOnRanks(ranks, items, processItem, 2));
  const expected = items.map((item, index) => item + index);
  t.deepEqual(await Promise.all(createRanks(3).map(collectResults)), [
    expected,
    expected,
    expected,
  ]);
  t.is(callCount, items.length);
});

test("stop makes the other ranks' next collective throw, and all ranks finalize", async (t) => {
  const [first, second] = createRanks(2);
  const stopPromise = second.stop(new Error("Interrupted."), () => second.barrier());
  const error = await t.throwsAsync(first.allReduceSum(1), { instanceOf: RankStoppedError });
  t.is(error.message, "Rank 1: Interrupted.");
  t.false(first.stopped);
  await Promise.all([stopPromise, first.stop(error, () => first.barrier())]);
  t.true(first.stopped && second.stopped);
});

test("assertEqualAcrossRanks throws if a value differs", async (t) => {
  const devices = ["cuda", "cuda", "cpu"];
  const message = /Ranks 0 and 2 differ in their device \(cuda and cpu\)/;
  const checkDevice = (ranks) => ranks.assertEqualAcrossRanks({ device: devices[ranks.rank] });
  await Promise.all(createRanks(3).map((ranks) => t.throwsAsync(checkDevice(ranks), { message })));
});

test("detectLaunch recognizes launcher variables and ignores a Slurm batch script", (t) => {
  const slurm = { SLURM_STEP_NUM_TASKS: "2", SLURM_LOCALID: "0" };
  const mpirun = { OMPI_COMM_WORLD_SIZE: "16", OMPI_COMM_WORLD_LOCAL_RANK: "5" };
  t.like(detectLaunch(slurm), { worldSize: 2, localRank: 0 });
  t.like(detectLaunch({ ...slurm, ...mpirun }), { worldSize: 16, localRank: 5 });
  t.is(detectLaunch({ SLURM_NTASKS: "8" }), undefined);
  t.is(detectLaunch({ OMPI_COMM_WORLD_SIZE: "1" }), undefined);
});

test("selectVisibleDevice indexes the visible devices by local rank", (t) => {
  t.is(selectVisibleDevice(3, undefined), "3");
  t.is(selectVisibleDevice(1, "4,6,7"), "6");
  t.is(selectVisibleDevice(5, "0"), "0");
  t.is(selectVisibleDevice(2, "4,6"), "");
});
