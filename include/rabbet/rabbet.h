// All of Rabbet.
#pragma once

#include "rabbet/compile.h"
#include "rabbet/creation.h"
#include "rabbet/device.h"
#include "rabbet/elementwise.h"
#include "rabbet/fft.h"
#include "rabbet/generate.h"
#include "rabbet/image.h"
#include "rabbet/io.h"
#include "rabbet/kernel.h"
#include "rabbet/linalg.h"
#include "rabbet/nn.h"
#include "rabbet/onnx.h"
#include "rabbet/reductions.h"
#include "rabbet/tensor.h"
#include "rabbet/views.h"
#include "rabbet/workers.h"
