#include "include/value.h"
#pragma message "it is large"
char large[5 << 20] = {VALUE};
