/** TensorBoard's event files: `Event` messages of its event.proto, in TFRecord framing. */
import { appendFileSync } from "node:fs";
import { mkdir, readdir } from "node:fs/promises";
import { join } from "node:path";
import crc32c from "crc-32/crc32c.js";
import { PbfWriter } from "pbf";
import { wrapWriteError } from "../common/write-file.js";

const FIELDS = {
  event: { wallTime: 1, step: 2, fileVersion: 3, summary: 5, sessionLog: 7 },
  summary: { value: 1 },
  value: { tag: 1, simpleValue: 2 },
  sessionLog: { status: 1 },
};
const FILE_VERSION = "brain.Event:2";
const SESSION_START = 1;
const FILE_PREFIX = "events.out.tfevents.";
const FILE_NUMBER_DIGITS = 6;
const CRC_MASK = 0xa282ead8;

function encodeMessage(writeFields: (message: PbfWriter) => void): Uint8Array {
  const message = new PbfWriter();
  writeFields(message);
  return message.finish();
}

function computeMaskedCrc(bytes: Uint8Array): Uint8Array {
  const crc = crc32c.buf(bytes);
  const maskedCrc = (((crc >>> 15) | (crc << 17)) + CRC_MASK) >>> 0;
  return encodeMessage((pbf) => pbf.writeFixed32(maskedCrc));
}

function encodeRecord(step: number, field: keyof typeof FIELDS.event, content: Uint8Array): Buffer {
  const event = encodeMessage((pbf) => {
    pbf.writeDoubleField(FIELDS.event.wallTime, Date.now() / 1000);
    pbf.writeVarintField(FIELDS.event.step, step);
    pbf.writeBytesField(FIELDS.event[field], content);
  });
  const lengthBytes = encodeMessage((pbf) => pbf.writeFixed64(event.length));
  return Buffer.concat([
    lengthBytes,
    computeMaskedCrc(lengthBytes),
    event,
    computeMaskedCrc(event),
  ]);
}

function writeScalar([tag, value]: [string, number], message: PbfWriter): void {
  message.writeStringField(FIELDS.value.tag, tag);
  message.writeFloatField(FIELDS.value.simpleValue, value);
}

/** Appends scalars to one event file. Holds no open file descriptor. */
export class ScalarLog {
  /** Creates a file in `directory`. TensorBoard discards old events with step >= `firstStep`. */
  static async open(directory: string, firstStep: number): Promise<ScalarLog> {
    const entries = await mkdir(directory, { recursive: true })
      .then(() => readdir(directory))
      .catch((error: unknown) => {
        throw wrapWriteError(directory, error);
      });
    // TensorBoard reads the files in name order.
    const fileCount = entries.filter((entry) => entry.startsWith(FILE_PREFIX)).length;
    const timestampSeconds = Math.floor(Date.now() / 1000);
    const suffix = String(fileCount).padStart(FILE_NUMBER_DIGITS, "0");
    const log = new ScalarLog(join(directory, `${FILE_PREFIX}${timestampSeconds}.cerl.${suffix}`));
    const sessionStartMessage = encodeMessage((pbf) =>
      pbf.writeVarintField(FIELDS.sessionLog.status, SESSION_START),
    );
    log.#appendBytes(encodeRecord(0, "fileVersion", Buffer.from(FILE_VERSION)));
    log.#appendBytes(encodeRecord(firstStep, "sessionLog", sessionStartMessage));
    return log;
  }

  private constructor(readonly path: string) {}

  /** Writes each numeric value of `metrics` with the tag `prefix` + name. */
  append(step: number, metrics: object, prefix = ""): void {
    const summary = encodeMessage((pbf) => {
      for (const [name, value] of Object.entries(metrics)) {
        if (typeof value !== "number" || name === "step") continue;
        pbf.writeMessage(FIELDS.summary.value, writeScalar, [prefix + name, value]);
      }
    });
    this.#appendBytes(encodeRecord(step, "summary", summary));
  }

  #appendBytes(bytes: Buffer): void {
    try {
      appendFileSync(this.path, bytes);
    } catch (error) {
      throw wrapWriteError(this.path, error);
    }
  }
}
