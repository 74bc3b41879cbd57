// For `node --import`: kills the process before save-related file operation number KILL_OPERATION_INDEX.
import { interceptFiles } from "./file-faults.js";

let remainingCount = Number(process.env.KILL_OPERATION_INDEX);
let isSaving = false;
interceptFiles((name) => {
  isSaving ||= name === "datasync";
  if (isSaving && remainingCount-- === 0) process.kill(process.pid, "SIGKILL");
});
