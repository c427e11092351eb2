/* A stand-in for NVIDIA's library, under the real nvidia-ml-py. It is an older driver with two cards. */
#include <string.h>

typedef struct { unsigned pid; unsigned long long time; unsigned sm, memory, encoder, decoder; } ProcessSample;
enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
static unsigned watts[] = {30, 412};

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 2, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, unsigned **card) { return *card = &watts[index], 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, unsigned **card) {
    return *card = &watts[1], strcmp(id, "00000000:0C:00.0") ? NOT_FOUND : 0;
}
int nvmlDeviceGetName(unsigned *card, char *name, unsigned size) { return strcpy(name, card == watts ? "T400" : "RTX"), 0; }
int nvmlDeviceGetPowerUsage(unsigned *card, unsigned *milliwatts) { return *milliwatts = *card * 1000, 0; }
int nvmlDeviceGetEnforcedPowerLimit(unsigned *card, unsigned *milliwatts) { return NOT_SUPPORTED; }
int nvmlDeviceGetClockInfo(unsigned *card, unsigned kind, unsigned *mhz) { return *mhz = kind == 1 ? 2700 : 1, 0; }
int nvmlDeviceGetUtilizationRates(unsigned *card, unsigned rates[2]) { return rates[0] = 99, rates[1] = 0, 0; }
int nvmlDeviceGetTemperature(unsigned *card, unsigned sensor, unsigned *celsius) { return *celsius = 71, 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(unsigned *card, unsigned long long *reasons) { return *reasons = 4, 0; }
int nvmlDeviceGetProcessUtilization(unsigned *card, ProcessSample *samples, unsigned *count, unsigned long long since) {
    if (since >= 20) return NOT_FOUND;
    if (!samples) return *count = 4, INSUFFICIENT_SIZE;
    samples[0] = (ProcessSample){42, 10, 55}, samples[1] = (ProcessSample){421, 20, 44};
    return 0;
}
