// Turns a crash or an endless loop in emulated code into fibers::abandon, for as long as a Traps object lives.
#pragma once
#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "fibers.h"

#pragma GCC visibility push(hidden)
namespace fibers {

class Traps {
 public:
  explicit Traps(double seconds_per_block) {
    owner_ = pthread_self();
    stack_t stack = {};
    stack.ss_sp = handler_stack_;
    stack.ss_size = sizeof handler_stack_;
    sigaltstack(&stack, &earlier_stack_);
    struct sigaction action = {};
    action.sa_handler = handle;
    action.sa_flags = SA_ONSTACK | SA_NODEFER;  // the handler leaves by _longjmp, which restores no mask
    for (int i = 0; i < count_; ++i) sigaction(signals_[i], &action, &earlier_[i]);
    watchdog_ = std::thread([=] { watch(std::chrono::duration<double>(seconds_per_block)); });
  }

  ~Traps() {
    {
      std::lock_guard<std::mutex> lock(mutex_);
      over_ = true;
    }
    ended_.notify_one();
    watchdog_.join();
    restore_handlers();
    sigaltstack(&earlier_stack_, nullptr);
  }

  static void note_new_block() { ++blocks_; }

 private:
  static void restore_handlers() {
    for (int i = 0; i < count_; ++i) sigaction(signals_[i], &earlier_[i], nullptr);
  }

  static void handle(int signal) {
    bool in_a_fiber = pthread_equal(pthread_self(), owner_) && current >= 0;
    if (signal == SIGXCPU && !in_a_fiber) return;
    if (!in_a_fiber) return restore_handlers();  // not ours: the fault repeats and meets its usual handler
    abandon(signal == SIGXCPU  ? "the CTA ran past its time limit, perhaps in an endless loop"
            : signal == SIGFPE ? "an integer was divided by zero"
                               : "an invalid memory access or trap, in a plain C expression");
  }

  void watch(std::chrono::duration<double> limit) {
    std::unique_lock<std::mutex> lock(mutex_);
    for (long seen = blocks_; !ended_.wait_for(lock, limit, [&] { return over_; }); seen = blocks_)
      if (seen == blocks_) pthread_kill(owner_, SIGXCPU);
  }

  static constexpr int count_ = 5;
  static constexpr int signals_[count_] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGXCPU};
  static inline struct sigaction earlier_[count_];
  static inline char handler_stack_[128 << 10];
  static inline pthread_t owner_;
  static inline std::atomic<long> blocks_;
  stack_t earlier_stack_;
  std::mutex mutex_;
  std::condition_variable ended_;
  bool over_ = false;
  std::thread watchdog_;
};

}  // namespace fibers
#pragma GCC visibility pop
