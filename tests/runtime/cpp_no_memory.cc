// Calls the library while `new` fails, and once more when it works again.
#include <precast.h>

#include <cstdio>
#include <cstdlib>
#include <new>

static bool exhausted = true;

void* operator new(std::size_t size) {
  if (exhausted) throw std::bad_alloc();
  return std::malloc(size);
}

static void report(precast_status status) { std::printf("%d %s\n", status, precast_last_error()); }

int main() {
  precast_pack* pack;
  report(precast_pack_open(nullptr, &pack));
  report(precast_pack_open("a file that is not there", &pack));
  exhausted = false;
  std::printf("%d\n", precast_pack_open(nullptr, &pack));
}
