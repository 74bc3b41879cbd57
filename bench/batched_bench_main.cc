// Runs llama.cpp's batched benchmark. The upstream main() may exit before the log is flushed.
#include "log.h"

int llama_batched_bench(int argc, char** argv);

int main(int argc, char** argv) {
  const int status = llama_batched_bench(argc, argv);
  common_log_flush(common_log_main());
  return status;
}
