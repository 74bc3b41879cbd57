// The simulator has one GPU and no collectives.
#include "model/collective.h"

#include <stdexcept>

namespace cerl {

std::unique_ptr<Collective> openCollective(Backend&) {
  throw std::runtime_error("openCollective: the simulator supports only one rank");
}

}  // namespace cerl
