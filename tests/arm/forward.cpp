// Runs .pte files with a phone's settings: mapped, with XNNPACK's weights cache and one workspace.
//
// Its argument is the library of LLM kernels. Each line of stdin is a file's absolute path, or a
// position and the tokens that start there. Those are answered on stdout with the number of logits,
// as an int64, and the logits, as floats.

#include <dlfcn.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/runtime.h>
#include <signal.h>

#include <cstdio>
#include <cstring>
#include <iostream>
#include <iterator>
#include <numeric>
#include <optional>
#include <sstream>

using namespace executorch::extension;
using namespace executorch::runtime;

// The wheel's LLM kernels also register with torch as they load, and count references with
// ARMv8.1's LDADD. This does that one instruction for an ARMv8.0 core. Any other still kills.
static void do_ldadd(int, siginfo_t*, void* context) {
  mcontext_t& cpu = static_cast<ucontext_t*>(context)->uc_mcontext;
  const uint32_t code = *reinterpret_cast<uint32_t*>(cpu.pc);
  if ((code & 0xbf20fc00) != 0xb8200000) {
    signal(SIGILL, SIG_DFL);
    return;
  }
  const size_t bytes = code >> 30 & 1 ? 8 : 4;
  const unsigned addend = code >> 16 & 31, base = code >> 5 & 31, result = code & 31;
  void* address = reinterpret_cast<void*>(base == 31 ? cpu.sp : cpu.regs[base]);
  uint64_t old = 0;
  std::memcpy(&old, address, bytes);
  const uint64_t sum = old + (addend == 31 ? 0 : cpu.regs[addend]);
  std::memcpy(address, &sum, bytes);
  if (result != 31) cpu.regs[result] = old;
  cpu.pc += 4;
}

static void load_kernels(const char* path) {
  struct sigaction action = {};
  action.sa_sigaction = do_ldadd;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
  ET_CHECK_MSG(dlopen(path, RTLD_LAZY), "%s", dlerror());
  signal(SIGILL, SIG_DFL);  // The model runs on what the core really has.
}

int main(int, char** argv) {
  runtime_init();
  load_kernels(argv[1]);
  BackendOptions<2> options;
  options.set_option("weight_cache_enabled", true);
  options.set_option("workspace_sharing_mode", 2);
  ET_CHECK(set_option("XnnpackBackend", options.view()) == Error::Ok);

  std::optional<Module> model;
  for (std::string line; std::getline(std::cin, line);) {
    if (line[0] == '/') {
      model.emplace(line, Module::LoadMode::Mmap);
      continue;
    }
    std::istringstream numbers(line);
    int64_t start;
    numbers >> start;
    std::vector<int64_t> tokens(std::istream_iterator<int64_t>(numbers), {});
    std::vector<int64_t> positions(tokens.size());
    std::iota(positions.begin(), positions.end(), start);
    const int count = tokens.size();
    const auto result =
        model->forward({make_tensor_ptr({1, count}, tokens), make_tensor_ptr({count}, positions)});
    ET_CHECK_MSG(result.ok(), "forward gave error %#x", static_cast<unsigned>(result.error()));
    const auto& logits = result->front().toTensor();
    const int64_t size = logits.numel();
    std::fwrite(&size, sizeof size, 1, stdout);
    std::fwrite(logits.const_data_ptr<float>(), sizeof(float), size, stdout);
    std::fflush(stdout);
  }
  std::_Exit(0);  // Unregistering from torch needs LDADD again.
}
