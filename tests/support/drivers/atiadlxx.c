/* A stand-in for AMD's Display Library, with its documented layouts. It lists an iGPU and then a card, twice. */
#include <stddef.h>

typedef struct {
    int size, index; char udid[256]; int bus, device, function, vendor; char name[256], display[256];
    int present, exists; char path[256], path_extension[256], pnp[256]; int display_index;
} AdapterInfo;
typedef struct { int size; struct { int supported, value; } sensors[256]; } Output;
_Static_assert(sizeof(AdapterInfo) == 1572 && sizeof(Output) == 2052, "sizes");
_Static_assert(offsetof(AdapterInfo, bus) == 264 && offsetof(AdapterInfo, name) == 280, "offsets");

enum { UNSUPPORTED = -8, INVALID = -3, CARD = 5, HANDLE = 77 };
int has_shared_log = 1, has_board_power = 1, fails = 0, open_things = 0;
static void *const CONTEXT = (void *)0x7654321012345678; /* a pointer cut to 32 bits is refused */
static void *(*allocate)(int);
static int shared_memory;
#define CHECK(condition) if (context != CONTEXT || !(condition)) return INVALID

int ADL2_Main_Control_Create(void *(*callback)(int), int connected, void **context) {
    allocate = callback; *context = CONTEXT; open_things++; return 0;
}
int ADL2_Main_Control_Destroy(void *context) { CHECK(1); open_things--; return 0; }
int ADL2_Adapter_NumberOfAdapters_Get(void *context, int *count) { CHECK(1); *count = 4; return 0; }
int ADL2_Adapter_AdapterInfo_Get(void *context, AdapterInfo *adapters, int size) {
    CHECK(size == 4 * sizeof(AdapterInfo));
    adapters[0] = (AdapterInfo){.index = 0, .bus = 0x12, .vendor = 1002, .name = "AMD Radeon(TM) Graphics"};
    adapters[1] = (AdapterInfo){.index = 2, .bus = 0x2d, .vendor = 10, .name = "Another vendor's"};
    for (int output = 0; output < 2; output++)
        adapters[2 + output] = (AdapterInfo){.index = CARD + output, .bus = 0x0c, .vendor = -1002,
                                             .udid = "PCI_VEN_1002&DEV_744C", .name = "AMD Radeon RX 7900 XTX"};
    return 0;
}

static int fill(int adapter, Output *out, int clock) {
    if (fails) return UNSUPPORTED;
    int values[][2] = {{1, clock}, {8, 61}, {19, 100}, {23, 31}, {27, 78}, {35, 3}};
    for (int i = 0; i < 6; i++) out->sensors[values[i][0]].supported = 1, out->sensors[values[i][0]].value = values[i][1];
    out->sensors[20].supported = adapter == CARD, out->sensors[20].value = 4;
    out->sensors[73].supported = adapter == CARD && has_board_power, out->sensors[73].value = 240;
    return 1; /* fine, with a note */
}
int ADL2_New_QueryPMLogData_Get(void *context, int adapter, Output *out) { CHECK(1); return fill(adapter, out, 3099); }

int ADL2_Overdrive8_PMLog_ShareMemory_Support(void *context, int adapter, int *supported, int option) {
    CHECK(1); *supported = has_shared_log; return 0;
}
int ADL2_Device_PMLog_Device_Create(void *context, int adapter, unsigned *handle) {
    CHECK(1); *handle = HANDLE; open_things++; return 0;
}
int ADL2_Device_PMLog_Device_Destroy(void *context, unsigned handle) { CHECK(handle == HANDLE); open_things--; return 0; }
int ADL2_Overdrive8_PMLogSenorType_Support_Get(void *context, int adapter, int *count, int **kinds) {
    CHECK(1); *count = 2; *kinds = allocate(2 * sizeof(int)); (*kinds)[0] = 1; (*kinds)[1] = 73; return 0;
}
int ADL2_Overdrive8_PMLog_ShareMemory_Start(void *context, int adapter, int milliseconds, int count, int *kinds,
                                            unsigned *handle, void **memory, int option) {
    CHECK(*handle == HANDLE && count == -1 && !kinds); *memory = &shared_memory; open_things++; return 0;
}
int ADL2_Overdrive8_PMLog_ShareMemory_Read(void *context, int adapter, int count, int *kinds, void **memory, Output *out) {
    CHECK(count == 2 && kinds[1] == 73 && *memory == &shared_memory); return fill(adapter, out, 3100);
}
int ADL2_Overdrive8_PMLog_ShareMemory_Stop(void *context, int adapter, unsigned *handle) {
    CHECK(*handle == HANDLE); open_things--; return 0;
}
