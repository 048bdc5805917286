// Draws a ring, and has a model name it. Its argument is examples/classifier/model.onnx. See docs/c.md.
#include <rabbet/c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 56, CLASSES = 8 };
static const char* const names[CLASSES] = {"circle", "crescent", "cross", "heart",
                                           "ring",   "square",   "star",  "triangle"};

static void check(RabbetStatus* status) {
  if (status == NULL) return;
  fprintf(stderr, "%s\n", rabbet_status_message(status));
  rabbet_status_free(status);
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 2) return fprintf(stderr, "usage: %s MODEL\n", argv[0]), 2;
  RabbetModel* model;
  check(rabbet_model_load(argv[1], NULL, &model));

  static float pixels[3][SIDE][SIDE];
  for (int y = 0; y < SIDE; ++y) {
    for (int x = 0; x < SIDE; ++x) {
      const int distance = (x - 28) * (x - 28) + (y - 28) * (y - 28);
      pixels[0][y][x] = pixels[1][y][x] = pixels[2][y][x] = distance > 10 * 10 && distance < 18 * 18 ? 2 : -1;
    }
  }

  const int64_t shape[] = {1, 3, SIDE, SIDE};
  RabbetTensor *input, *output;
  float scores[CLASSES];
  check(rabbet_tensor_wrap(pixels, RABBET_F32, 4, shape, NULL, "cpu", &input));
  check(rabbet_model_run(model, &input, 1, NULL, &output, 1));
  check(rabbet_tensor_read(output, NULL, scores, sizeof scores));

  int best = 0;
  for (int i = 1; i < CLASSES; ++i) best = scores[i] > scores[best] ? i : best;
  printf("%s, with a score of %.3f, on %s\n", names[best], scores[best], rabbet_model_device(model));

  rabbet_tensor_free(output);
  rabbet_tensor_free(input);
  rabbet_model_free(model);
  return 0;
}
