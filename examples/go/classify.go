// Draws a ring, and has a model name it. Its argument is examples/classifier/model.onnx. See docs/c.md.
package main

// #cgo LDFLAGS: -lrabbet_c
// #include <rabbet/c_api.h>
// #include <stdlib.h>
import "C"

import (
	"errors"
	"fmt"
	"log"
	"os"
	"unsafe"
)

const side = 56

var names = [...]string{"circle", "crescent", "cross", "heart", "ring", "square", "star", "triangle"}

func errorOf(status *C.RabbetStatus) error {
	if status == nil {
		return nil
	}
	defer C.rabbet_status_free(status)
	return errors.New(C.GoString(C.rabbet_status_message(status)))
}

func load(path string) (model *C.RabbetModel, err error) {
	text := C.CString(path)
	defer C.free(unsafe.Pointer(text))
	err = errorOf(C.rabbet_model_load(text, nil, &model))
	return
}

// Any number of goroutines may call it with one model.
func classify(model *C.RabbetModel, pixels *[3][side][side]float32) (scores [len(names)]float32, err error) {
	shape := []C.int64_t{1, 3, side, side}
	var input, output *C.RabbetTensor
	// C may keep no pointer to Go's memory, so this is a copy and not rabbet_tensor_wrap.
	if err = errorOf(C.rabbet_tensor_create(unsafe.Pointer(pixels), C.RABBET_F32, 4, &shape[0], &input)); err != nil {
		return
	}
	defer C.rabbet_tensor_free(input)
	if err = errorOf(C.rabbet_model_run(model, &input, 1, nil, &output, 1)); err != nil {
		return
	}
	defer C.rabbet_tensor_free(output)
	err = errorOf(C.rabbet_tensor_read(output, nil, unsafe.Pointer(&scores), C.size_t(unsafe.Sizeof(scores))))
	return
}

func ring() (pixels [3][side][side]float32) {
	for channel := range pixels {
		for y, row := range pixels[channel] {
			for x := range row {
				pixels[channel][y][x] = -1
				if distance := (x-28)*(x-28) + (y-28)*(y-28); distance > 10*10 && distance < 18*18 {
					pixels[channel][y][x] = 2
				}
			}
		}
	}
	return
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: classify MODEL")
	}
	model, err := load(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	defer C.rabbet_model_free(model)

	pixels := ring()
	scores, err := classify(model, &pixels)
	if err != nil {
		log.Fatal(err)
	}
	best := 0
	for i, score := range scores {
		if score > scores[best] {
			best = i
		}
	}
	fmt.Printf("%s, with a score of %.3f, on %s\n", names[best], scores[best], C.GoString(C.rabbet_model_device(model)))
}
