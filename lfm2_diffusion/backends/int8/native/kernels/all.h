// The kernels, written once over `Floats` and `Ints` and compiled once per instruction set.
//
// A row's bits never depend on the other rows, the threads or the tiling: integer sums are exact, and every float sum
// runs in an order that the row alone fixes. Batching, speculation and prefix caching rely on this.

#include "vector_math.h"
// Each needs only the files in the paragraphs above its own.
#include "quantize.h"

#include "attention.h"
#include "sampler.h"
#include "linear.h"
#include "short_conv.h"
